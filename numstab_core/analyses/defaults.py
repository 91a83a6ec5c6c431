"""The analyses' default settings. The command shows them in its help, so this imports nothing that is slow to load."""

from dataclasses import dataclass

from numstab_core.base.errors import NumstabError
from numstab_core.base.settings import check_types

# A plan's budget.
MAX_KL = 1e-3
MIN_SQNR_DB = 30.0  # for an output that is not logits

# Quantising.
ROUNDINGS = ("gptq", "nearest")
USUAL_FORMATS = ("int4:group64", "int8:channel")
USUAL_GGUF_FORMATS = ("Q3_K", "IQ4_XS", "IQ4_NL", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0")
USUAL_ONNX_FORMATS = ("int4:group32", "int8:channel", "int8:group32", "keep")


@dataclass(frozen=True)
class StabilitySettings:
    precision_tolerance: float = 1e-4
    overflow_threshold: float = 1e6
    underflow_threshold: float = 1e-10
    min_gradient_norm: float = 1e-8
    max_gradient_norm: float = 100.0
    max_loss_variation: float = 0.01
    iterations: int = 5  # perturbed passes for the loss, on each input
    verbose: bool = False  # each result on the "numstab" logger, at level INFO
    random_inputs: int = 0
    input_range: float = 1.0
    pathological: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_types(self)
        if not 2 <= self.iterations <= 1000 or self.random_inputs > 1000:
            raise NumstabError("iterations must be from 2 to 1,000, and random_inputs at most 1,000.")
        if self.min_gradient_norm > self.max_gradient_norm or self.underflow_threshold > self.overflow_threshold:
            raise NumstabError("min_gradient_norm and underflow_threshold must not be above their upper bounds.")
