"""Cached kernels load without Numba's registries. That uses its private cache, so this is a canary too."""

import subprocess
import sys

SCAN = """
import sys, numpy as np, numstab_core as ns
x = np.linspace(-3, 3, 64 * 64).reshape(64, 64)
run = ns.scan({"a.weight": x, "b.weight": x.astype("f4")}, formats="fp16,int8:channel,nvfp4")
print(run.table["sqnr_db"].tolist(), "numba.np.arraymath" in sys.modules)
"""
LOAD_ALL = """
import importlib, pkgutil, numstab_core.numerics as numerics
loaded = 0
for found in pkgutil.walk_packages(numerics.__path__, "numstab_core.numerics."):
    for kernel in vars(importlib.import_module(found.name)).values():
        if type(getattr(kernel, "_cache", None)).__name__ == "_QuickCache":
            for signature, *_ in kernel._cache._cache_file._load_index():
                loaded += kernel._cache.load_overload(signature, kernel.targetctx) is not None
print(loaded)
"""


def output_of(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_a_second_process_gets_the_same_figures_and_links_every_cached_kernel():
    first, second = (output_of(SCAN).rsplit(maxsplit=1) for _ in range(2))
    assert second == [first[0], "False"]
    assert int(output_of(LOAD_ALL)) > 3
