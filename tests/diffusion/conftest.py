import pytest

from numstab_core.models.inputs.diffusion import denoiser_inputs, pipeline_inputs


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """Six steps and then three, in place of fifty and ten."""
    monkeypatch.setattr(pipeline_inputs, "_MOST_STEPS", 6)
    monkeypatch.setattr(pipeline_inputs, "_FEWER_STEPS", 3)
    monkeypatch.setattr(denoiser_inputs, "_STEPS", 6)
