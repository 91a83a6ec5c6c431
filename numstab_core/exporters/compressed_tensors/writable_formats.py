"""Which formats compressed-tensors can hold. Nothing here loads torch."""

from numstab_core.numerics.scaled.targets import GgmlFormat, ScaledFormat, Target


def is_writable(format: Target) -> bool:
    """Whether compressed-tensors has a layout for weights in this format."""
    if not isinstance(format, ScaledFormat) or isinstance(format, GgmlFormat):
        return False
    if format.element.name in ("int4", "int8"):
        return format.height == 1
    return format.element.name == "e2m1" or (format.element.name == "fp8_e4m3" and format.rule.has_free_scales)


def needs_bf16(format: Target) -> bool:
    """Whether a model with weights in this format must compute in bf16. The library unpacks fp4 to nothing else."""
    return isinstance(format, ScaledFormat) and format.element.name == "e2m1"
