"""What surrounds the kernels: starting, compiling, many tensors, text, and comparing."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file
from support.apart import measured
from support.checkpoints import dense, experts
from support.timing import best_of, print_table

import numstab_core as ns

_COMMAND = "from numstab_core.cli.main import run; run()"
_FIRST_OPENING = """
import sys, time
from numstab_core.service.requests import OpenRequest, SourceSpec
from numstab_core.service.serving.service import Service
service = Service(loopback=True)
if sys.argv[2] == "warm":
    service.warm_up()
start = time.perf_counter()
(job := service.ask(OpenRequest(SourceSpec(sys.argv[1])))).ended.wait()
assert job.outcome.runs
print(time.perf_counter() - start)
"""


def command(program: str, *arguments: object, **settings: str) -> bytes:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    line = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.check_output(line, env=environment | settings)


def row(work: str, ours: float, against: str, theirs: float, target: object) -> tuple[object, ...]:
    return work, f"{ours:.2f} s", against, f"{theirs:.2f} s", f"{ours / theirs:.2f}", target


def fixed_costs(folder: Path) -> list[tuple[str, str]]:
    save_file({"weight": np.ones((64, 64), np.float32)}, tiny := folder / "tiny.safetensors")
    times = best_of(9, scan=lambda: command(_COMMAND, "scan", tiny), help=lambda: command(_COMMAND, "--help"))
    many, _ = measured("ns.scan(path)", experts(folder / "experts", 20_000), turns=5)
    return [
        ("`numstab --help`, as a process", f"{times['help']:.2f} s"),
        ("`numstab scan` of a tiny file, as a process", f"{times['scan']:.2f} s"),
        ("a scan of 20,000 small tensors", f"{many:.2f} s"),
    ]


def first_opening(folder: Path) -> tuple[object, ...]:
    small = experts(folder / "small", 20)
    cold, warm = (
        float(command(_FIRST_OPENING, small, way, NUMBA_CACHE_DIR=place, NUMSTAB_RESULTS=place))
        for way in ("cold", "warm")
        for place in [str(folder / way)]
    )
    return row("the dashboard's first scan, after its warm-up", warm, "without the warm-up", cold, "hidden")


def text(folder: Path, work: str, shape: tuple[int, int]) -> tuple[object, ...]:
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=shape)).add_prefix("c")
    frame.to_csv(path := folder / "table.csv", index=shape[1] > 1)
    times = best_of(3, scan=lambda: ns.scan(path), pandas=lambda: pd.read_csv(path))
    return row(work, times["scan"], "`pandas.read_csv`", times["pandas"], 5)


def read_whole(folder: Path) -> None:
    buffer = bytearray(1 << 24)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def checkpoint(folder: Path) -> list[tuple[object, ...]]:
    first, second = dense(folder / "first", 1), dense(folder / "second", 1, stretch=1.003)
    times = best_of(
        5, scan=lambda: ns.scan(first), compare=lambda: ns.compare(first, second), read=lambda: read_whole(first)
    )
    return [
        row("`compare` of two bf16 checkpoints of 1 GB", times["compare"], "a scan of one", times["scan"], 4),
        row("a scan of that checkpoint", times["scan"], "reading its file on one core", times["read"], 3),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print_table("Fixed costs", ("work", "time"), fixed_costs(folder))
        rows = [
            first_opening(folder),
            text(folder, "a scan of a CSV of a million cells", (10_000, 100)),
            text(folder, "a scan of one column of five million", (4_999_000, 1)),
            *checkpoint(folder),
        ]
    print_table("Overheads", ("work", "time", "against", "its time", "ratio", "target"), rows)
