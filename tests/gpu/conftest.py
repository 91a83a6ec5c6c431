import os

import pytest
import torch

from numstab_core.analyses.diff import diff
from numstab_core.backends.torch import devices, memory
from numstab_core.backends.torch.exported import run_limits
from tests.backends import simulated_gpu

IS_SIMULATED = "NUMSTAB_SIMULATED_GPU" in os.environ  # as tests/backends/test_devices.py sets it


@pytest.fixture(autouse=True, scope="session")
def peak_bytes():
    """Gives a function for the most bytes on the GPU since it was last called. Without a GPU, it fails every test."""
    if IS_SIMULATED:
        device = simulated_gpu.plug_in()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, "parse_device", lambda name: device if name == "cuda" else devices.parse_device(name))
            patch.setattr(diff, "parse_device", memory.parse_device)
            patch.setitem(run_limits._FASTEST_FLOPS, device.type, 1e12)
            yield simulated_gpu.Memory.take_peak
        return
    assert torch.cuda.is_available(), "torch sees no CUDA device"

    def take_peak():
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    yield take_peak
