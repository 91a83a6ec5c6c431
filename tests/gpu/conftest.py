import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def a_gpu():
    """These tests exist to be run on one, so without it they fail and do not skip."""
    assert torch.cuda.is_available(), "torch sees no CUDA device"
