"""A torch model's layers, and the ranges that a scheme's fixed scales need, from a run that a Calibrator watched."""

from collections.abc import Iterable, Sequence
from typing import Any

from numstab_core.backends.torch.interception.layers.calibrating import Calibrator
from numstab_core.backends.torch.layers.layer_discovery import layers_of
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.weights.lazy_tensors import extremes
from numstab_core.base.errors import NumstabError
from numstab_core.engine.module_names import inside
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer, fused_groups
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.numerics.scaled.grid import Range
from numstab_core.numerics.scaled.targets import ScaledFormat, Target


def calibration_of(module: Any, calibrator: Calibrator, schemes: Sequence[Scheme]) -> tuple[list[Layer], Calibration]:
    """All of the module's layers, with what these schemes need to know of them."""
    caches_a_latent = getattr(getattr(module, "config", None), "kv_lora_rank", None)
    if caches_a_latent and any(scheme.kv_cache for scheme in schemes):
        raise NumstabError("This model caches a latent in place of keys and values, which numstab cannot round.")
    layers = layers_of(module, calibrator.forms, calibrator.computed)
    attention = [name for name, side in calibrator.caches if side and _keeps_a_cache(module, name)]
    caches = {name: (calibrator.caches[name, 0], calibrator.caches[name, 1]) for name in attention}
    stored = [layer for layer in layers if layer.weight not in calibrator.computed]
    weight_ranges = fused_ranges(module, stored, (scheme.weights for scheme in schemes))
    return layers, Calibration(calibrator.inputs, caches, weight_ranges)


def fused_ranges(model: Any, layers: Sequence[Layer], formats: Iterable[Target]) -> dict[str, Range]:
    """For each weight, the range of its values together with those of the layers that a runtime fuses it with.

    A fused kernel has one of NVFP4's outer scales for all its layers. For other formats, no weight is read.
    """
    if not any(isinstance(format, ScaledFormat) and format.rule.has_tensor_scale for format in formats):
        return {}
    ranges: dict[str, Range] = {}
    for group in fused_groups(layers, with_experts=False).values():
        bounds: list[float] = []
        for layer in group:
            bounds += map(float, extremes(model.get_parameter(layer.weight)).nan_to_num(0, 0, 0))
        ranges |= {layer.weight: (min(bounds), max(bounds)) for layer in group}
    return ranges


def _keeps_a_cache(model: Any, attention: str) -> bool:
    """Whether this attention module is in a decoder. Nothing is known of a bare module, so there all count."""
    if not is_pretrained(model):
        return True
    decoder = next((name for name, module in model.named_modules() if module is model.get_decoder()), "")
    return bool(model.can_generate()) and inside(attention, decoder)
