"""The formats that an ONNX graph can be written in. Nothing here loads torch or onnx."""

from numstab_core.base.errors import NumstabError
from numstab_core.engine.quantising.schemes import PRESETS, Scheme, activations_name
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import GgmlFormat, ScaledFormat

RUNTIME = "onnxruntime"
FLOAT_FORMATS = ("fp16", "fp32")  # onnxruntime loads few ops in bf16, and ONNX has no bf16 Conv before opset 22
OFFERED_FORMATS = (
    *("int4:group128", "int4:group64", "int4:group32", "int4:group32:asym"),
    *("int8:channel", "int8:group128", "int8:group64", "int8:group32"),
)


def check_scheme(scheme: Scheme) -> None:
    """Raise NumstabError unless a graph's layers can be written in it."""
    format = scheme.weights
    has_integers = isinstance(format, ScaledFormat) and is_integer(format.element) and format.height == 1
    if not has_integers or isinstance(format, GgmlFormat) or format.bits not in (4, 8):
        raise NumstabError(
            f"A graph cannot be written in {scheme.name}, though `trace` can show its harm. It takes fp16, or int8 "
            "or int4 with a scale such as :channel or :group32."
        )
    if scheme.activations and activations_name(scheme.activations) not in ("int8:token", FP32.name):
        raise NumstabError(
            "onnxruntime's integer kernels round activations in their own way. Give no format for them, or fp32 to "
            "leave them as they are."
        )


def uses_integer_kernels(scheme: Scheme) -> bool:
    """Whether a layer's inputs are rounded too. They are, unless fp32 or a name such as W8A16 says otherwise."""
    if scheme.activations:
        return scheme.activations is not FP32
    return scheme.name not in PRESETS


def time_sentence(time: float) -> str:
    return f"On this processor, it takes {time:.2f} of fp32's time."


def nothing_to_quantise(label: str) -> NumstabError:
    return NumstabError(f"{label} has no MatMul, Gemm, Conv or Gather with stored floats left to quantise.")
