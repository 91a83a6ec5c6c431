"""Statistics plus four formats on 100M elements: the scan against torch, NumPy and one plain read."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from support.baselines import FORMATS, with_numpy, with_torch
from support.timing import best_of, print_table

import numstab_core as ns
from numstab_core.numerics.arrays import as_array

CHUNKS = (1 << 16, 1 << 18, 1 << 20)


def plain_read(array: np.ndarray) -> None:
    """A vectorised integer maximum on all cores, which is as fast as memory delivers."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(np.max, np.array_split(array.reshape(-1).view(np.uint32), os.cpu_count())))


def fastest_chunk(baseline, values) -> int:
    return int(
        min((times := best_of(2, **{str(n): partial(baseline, values[:1000], n) for n in CHUNKS})), key=times.get)
    )


def measure(tensor: torch.Tensor, target: int) -> list[str]:
    array = as_array(tensor)
    ours, theirs = ns.scan({"w": array}, list(FORMATS)).table, with_torch(tensor, CHUNKS[0])
    np.testing.assert_allclose(ours["sqnr_db"], list(theirs.values()), atol=0.01)
    times = best_of(
        5,
        torch=partial(with_torch, tensor, fastest_chunk(with_torch, tensor)),
        scan=lambda: ns.scan({"w": array}, list(FORMATS)),
        read=lambda: plain_read(array),
    )
    times |= best_of(1, numpy=partial(with_numpy, array, fastest_chunk(with_numpy, array)))
    speedup = min(times["torch"], times["numpy"]) / times["scan"]
    ratios = f"{speedup:.0f}x (target {target}x)", f"{times['scan'] / times['read']:.1f}x"
    return [
        ours["dtype"][0],
        *(f"{seconds * 1000:,.0f} ms" for seconds in map(times.get, ("torch", "numpy", "scan", "read"))),
        *ratios,
    ]


if __name__ == "__main__":
    weights = torch.randn(25_000, 4_000, generator=torch.Generator().manual_seed(0)) * 0.02
    headers = "source", "torch", "NumPy", "scan", "plain read", "against the faster", "scan / read"
    print_table("Scan speed", headers, [measure(weights, 20), measure(weights.bfloat16(), 35)])
