"""What the command loads, and what a new installation compiles."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


def python(program, *arguments, **settings):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=os.environ | settings, check=True, capture_output=True, text=True).stdout


def test_help_loads_no_numerical_library():
    program = """
import sys
from numstab_core.cli.main import app
for arguments in (["--help"], ["scan", "--help"], ["plan", "--help"]):
    app(arguments, standalone_mode=False)
print(sorted({"numpy", "pandas", "numba", "torch", "rich.table"} & set(sys.modules)))
"""
    printed = python(program)
    assert "--max-kl" in printed
    assert printed.splitlines()[-1] == "[]"


def test_after_the_dashboard_s_warm_up_opening_a_checkpoint_loads_no_further_kernel(tmp_path):
    values = np.random.default_rng(0).standard_normal((700, 300), np.float32)
    tensors = {f"{kind.__name__}.{index}": values[:rows].astype(kind) for index, rows in enumerate([700] + [3] * 20)
               for kind in (np.float32, np.float16, ml_dtypes.bfloat16)}  # fmt: skip
    save_file(tensors, tmp_path / "x.safetensors")
    program = """
import sys, numstab_core as ns
from numstab_core.service.working import warming
warming.warm_up(None, None, None)
print("warmed up")
ns.scan(sys.argv[1], [format.name for format in warming.SCANNED_AT_ONCE])
"""
    printed = python(program, tmp_path / "x.safetensors", NUMBA_DEBUG_CACHE="1")  # a line for each load and each save
    while_warming, while_scanning = printed.split("warmed up\n")
    assert "[cache] data" in while_warming
    assert while_scanning == ""
