import os
import subprocess
import sys


def test_a_scan_runs_where_no_kernel_cache_can_be_written():
    """numba is told to look only in a folder that is not set, which is how a read-only install looks to it."""
    code = "import numpy as np, numstab_core as ns; print(ns.scan({'w': np.float32([[7e4, 1]])}, ['fp16']).verdict)"
    settings = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)
    assert done.stdout == "unsafe\n", done.stderr


def test_a_second_process_compiles_no_kernel():
    code = """
import numpy as np, numstab_core as ns
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    ns.scan({"w": np.float32([1])})
print("compiled", len(compilations.buffer))
"""
    settings = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    _, second = (subprocess.check_output([sys.executable, "-c", code], env=settings, text=True) for _ in range(2))
    assert "data loaded" in second
    assert second.splitlines()[-1] == "compiled 0"
