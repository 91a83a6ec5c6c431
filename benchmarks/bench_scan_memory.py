"""Peak memory and time of scanning or comparing one tensor in a file: 2 GiB against a tenth of that. Linux only."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import print_table

# In a process of its own, so that the peak is the scan's. It includes whatever is mapped at the time.
SCAN = """
import re, sys, time, numstab_core as ns
path, task = sys.argv[1:]
def scan():
    start = time.perf_counter()
    ns.compare(path, path) if task == "compare" else ns.scan(path, "fp16,bf16,fp8_e4m3,fp8_e5m2")
    return time.perf_counter() - start
seconds = min(scan(), scan())
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure(path: Path, rows: int, dtype: str, task: str) -> tuple[float, float]:
    array = np.lib.format.open_memmap(path, "w+", dtype, (rows, 8192))
    array[:] = np.random.default_rng(0).normal(0, 0.02, 8192)
    array.flush()
    seconds, kibibytes = subprocess.check_output([sys.executable, "-c", SCAN, path, task]).split()
    return float(seconds), int(kibibytes) * 1024 / 1e6


if __name__ == "__main__":
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for label, dtype in (("scan", "<f4"), ("scan, big-endian", ">f4"), ("compare", "<f4")):
            small, large = (measure(Path(folder, "x.npy"), rows, dtype, label) for rows in (6554, 65536))
            times = f"{small[0]:.2f} s", f"{large[0]:.2f} s", f"{large[0] / small[0]:.1f}x"
            table.append((label, *times, f"{small[1]:.0f} MB", f"{large[1]:.0f} MB"))
    headers = "fp32", "0.2 GiB", "2 GiB", "ratio", "peak at 0.2 GiB", "peak at 2 GiB"
    print_table("Scan memory and growth", headers, table)
