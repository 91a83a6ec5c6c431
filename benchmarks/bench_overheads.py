"""What surrounds the kernels: starting, compiling, many tensors, text, and comparing.

The first rows are set against release 1, which is taken from git and run with the same libraries.
"""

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

ROOT, RELEASE_1 = Path(__file__).parents[1], "bd46747"
TODAY = "from numstab_core.cli.main import run; run()"
BEFORE = "from numstab_core.cli.main import app; app()"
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


def command(tree: Path, program: str, *arguments: object, **settings: str) -> bytes:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    line = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.check_output(line, cwd=tree, env=environment | settings)


def row(work: str, ours: float, against: str, theirs: float, target: object) -> tuple[object, ...]:
    return work, f"{ours:.2f} s", against, f"{theirs:.2f} s", f"{ours / theirs:.2f}", target


def starting(folder: Path, release: Path) -> list[tuple[object, ...]]:
    save_file({"weight": np.ones((64, 64), np.float32)}, tiny := folder / "tiny.safetensors")
    times = best_of(
        9,
        scan=lambda: command(ROOT, TODAY, "scan", tiny),
        help=lambda: command(ROOT, TODAY, "--help"),
        before=lambda: command(release, BEFORE, "scan", tiny),
    )
    small = experts(folder / "small", 20)
    cold, warm = (
        float(command(ROOT, _FIRST_OPENING, small, way, NUMBA_CACHE_DIR=place, NUMSTAB_RESULTS=place))
        for way in ("cold", "warm")
        for place in [str(folder / way)]
    )
    return [
        row("`numstab scan` of a tiny file", times["scan"], "release 1", times["before"], 0.5),
        row("`numstab --help`", times["help"], "release 1's scan", times["before"], 0.2),
        row("the dashboard's first scan, after its warm-up", warm, "without the warm-up", cold, "hidden"),
    ]


def many_tensors(folder: Path, release: Path) -> tuple[object, ...]:
    path = experts(folder / "experts", 20_000)
    ours, before = (measured("ns.scan(path)", path, turns=5, tree=tree)[0] for tree in (ROOT, release))
    return row("a scan of 20,000 small tensors", ours, "release 1", before, 0.2)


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
        (release := (folder := Path(name)) / "release").mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE_1, "numstab_core"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
        rows = [
            *starting(folder, release),
            many_tensors(folder, release),
            text(folder, "a scan of a CSV of a million cells", (10_000, 100)),
            text(folder, "a scan of one column of five million", (4_999_000, 1)),
            *checkpoint(folder),
        ]
    print_table("Overheads", ("work", "time", "against", "its time", "ratio", "target"), rows)
