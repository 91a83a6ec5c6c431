"""Peak memory and time for one tensor in a file: 2 GiB against a tenth of that."""

import tempfile
from pathlib import Path

import numpy as np
from support.apart import growth_cells, measured
from support.timing import print_table

TASKS = {
    "scan": ("<f4", "ns.scan(path, FORMATS)"),
    "scan, big-endian": (">f4", "ns.scan(path, FORMATS)"),
    "scan, nvfp4": ("<f4", "ns.scan(path, 'nvfp4')"),
    "compare": ("<f4", "ns.compare(path, path)"),
    "convert, bf16": ("<f4", "ns.convert(path, f'{path}.{turn}', 'bf16')"),
    "convert, scaled fp8": ("<f4", "ns.convert(path, f'{path}.{turn}', 'fp8_e4m3:channel')"),
}


def measure(rows: int, dtype: str, statement: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        array = np.lib.format.open_memmap(path := Path(folder, "x.npy"), "w+", dtype, (rows, 8192))
        array[:] = np.random.default_rng(0).normal(0, 0.02, 8192)
        array.flush()
        return measured(statement, path)


if __name__ == "__main__":
    for task in TASKS.values():
        measure(64, *task)  # so that no peak is the compiler's
    table = [(name, *growth_cells(measure(6554, *task), measure(65536, *task))) for name, task in TASKS.items()]
    print_table("Memory and growth", ("fp32", "0.2 GiB", "2 GiB", "ratio", "peak at 0.2 GiB", "peak at 2 GiB"), table)
