"""Runs a statement in a process of its own, so that the peak memory is its own. Linux only."""

import subprocess
import sys
from pathlib import Path

_PROGRAM = """
import re, sys, time, numstab_core as ns
path, FORMATS = sys.argv[1], "fp16,bf16,fp8_e4m3,fp8_e5m2"
def timed(turn):
    start = time.perf_counter()
    {statement}
    return time.perf_counter() - start
seconds = min(map(timed, range({turns})))
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measured(statement: str, path: Path, turns: int = 2) -> tuple[float, float]:
    """The best time, and the peak in MB with whatever is mapped at the time."""
    program = _PROGRAM.format(statement=statement, turns=turns)
    seconds, kibibytes = subprocess.check_output([sys.executable, "-c", program, path]).split()
    return float(seconds), int(kibibytes) * 1024 / 1e6


def growth_cells(small: tuple[float, float], large: tuple[float, float]) -> tuple[str, ...]:
    times = f"{small[0]:.2f} s", f"{large[0]:.2f} s", f"{large[0] / small[0]:.1f}x"
    return *times, f"{small[1]:,.0f} MB", f"{large[1]:,.0f} MB"
