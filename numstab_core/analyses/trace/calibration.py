"""Turns a scheme into the Precision of one model, which takes a look at how that model runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numstab_core.backends.torch.interception.calibrating import Calibrator
from numstab_core.backends.torch.layer_discovery import layers_of
from numstab_core.backends.torch.lazy_tensors import extremes
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.engine.module_names import inside
from numstab_core.engine.precision import IN_FP32, IN_TF32, Precision, expand_recipe
from numstab_core.engine.quantised_layers import (
    Calibration,
    Layer,
    chosen_layers,
    fused_groups,
    parts_text,
    precision_of,
    refitted_notes,
)
from numstab_core.engine.schemes import Scheme, activations_name, is_calibrated, parse_scheme
from numstab_core.numerics.formats import MODEL_FORMATS, TF32
from numstab_core.numerics.scaled.grid import Range
from numstab_core.numerics.scaled.targets import Scaled, Target
from numstab_core.results.vocabulary import Recipe

_MOST_CALIBRATED = 64  # batches


@dataclass(frozen=True)
class SchemeOptions:
    """A scheme as it is asked for, before anything is known of the model."""

    scheme: Scheme
    keep: tuple[str, ...] = ()
    rest: Precision = IN_FP32

    @property
    def title(self) -> str:
        return self.scheme.title + f" (keep {', '.join(self.keep)})" * bool(self.keep)


def candidate_of(
    format: str, recipe: str, activations: str | None = None, kv_cache: str | None = None, keep: Sequence[str] = ()
) -> Precision | SchemeOptions:
    """What a trace's options ask for. A model computes in fp16 or bf16, and in any other format it is quantised."""
    scheme, patterns = parse_scheme(format, activations, kv_cache), patterns_in(keep)
    if scheme.name == TF32.name and not (patterns or scheme.activations or scheme.kv_cache):
        return IN_TF32
    if scheme.name not in MODEL_FORMATS:
        if recipe != Recipe.CAST:
            raise NumstabError(f"A recipe is a way to compute in fp16 or bf16, so {scheme.name} takes none.")
        return SchemeOptions(scheme, patterns)
    if patterns and not scheme.activations:
        raise NumstabError(f"keep is for quantised layers. To keep modules out of {scheme.name}, use `numstab plan`.")
    rest = expand_recipe(recipe, scheme.name)
    return SchemeOptions(scheme, patterns, rest) if scheme.activations or scheme.kv_cache else rest


def patterns_in(keep: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(str(pattern).strip() for pattern in ([keep] if isinstance(keep, str) else keep or ()))


@dataclass(frozen=True)
class CalibratedScheme:
    """A scheme on one model. Remedies are made by changing its fields."""

    asked: SchemeOptions
    layers: list[Layer]  # those that are quantised
    calibration: Calibration
    notes: tuple[str, ...]

    @property
    def precision(self) -> Precision:
        return precision_of(self.asked.scheme, self.layers, self.calibration, self.asked.rest)


def quantised_on(runner: TorchRunner, asked: Sequence[SchemeOptions]) -> list[CalibratedScheme]:
    """Scales that are fixed beforehand come from the first half of the batches, so that the rest can exceed them."""
    schemes = [each.scheme for each in asked]
    is_needed = any(is_calibrated(format) for scheme in schemes for format in (scheme.activations, scheme.kv_cache))
    count = min(max(len(runner.batches) // 2, 1), _MOST_CALIBRATED) if is_needed else 1
    layers, calibration = calibrated(runner.with_batches(runner.batches[:count]), schemes)
    found = []
    for each in asked:
        scheme, chosen = each.scheme, chosen_layers(layers, each.keep)
        if scheme.kv_cache and not calibration.caches:
            raise NumstabError("The model has no attention that would keep keys and values, so it has no KV cache.")
        if scheme.kv_cache and getattr(getattr(runner.model, "config", None), "kv_lora_rank", None):
            raise NumstabError("This model caches a latent in place of keys and values, which numstab cannot round.")
        if not chosen and not scheme.kv_cache:
            raise NumstabError(f"No linear layer, convolution or expert is left to put in {scheme.name}.")
        notes = [_what_is_rounded(each, chosen, layers), *refitted_notes((layer, scheme.weights) for layer in chosen)]
        if is_calibrated(scheme.activations) or is_calibrated(scheme.kv_cache):
            source = (
                f"the first {counted(count, 'input')}"
                if len(runner.batches) > 1
                else "this same input, so the result is optimistic"
            )
            notes.append(f"Fixed scales were calibrated on {source}.")
        found.append(CalibratedScheme(each, chosen, calibration, tuple(notes)))
    return found


def calibrated(runner: TorchRunner, schemes: Sequence[Scheme]) -> tuple[list[Layer], Calibration]:
    """All of the model's layers, and what these schemes need to know of them."""
    seen = Calibrator()
    for _ in runner.run_reference(seen):
        pass
    layers, model = layers_of(runner.model, seen.forms, seen.computed), runner.model
    attention = [name for name, side in seen.caches if side and _keeps_a_cache(model, name)]
    caches = {name: (seen.caches[name, 0], seen.caches[name, 1]) for name in attention}
    stored = [each for each in layers if each.weight not in seen.computed]
    return layers, Calibration(seen.inputs, caches, fused_ranges(model, stored, (each.weights for each in schemes)))


def fused_ranges(model: Any, layers: Sequence[Layer], formats: Iterable[Target]) -> dict[str, Range]:
    """A fused kernel has one of NVFP4's outer scales for all its layers. For other formats, no weight is read."""
    if not any(isinstance(format, Scaled) and format.rule.has_tensor_scale for format in formats):
        return {}
    found: dict[str, Range] = {}
    for group in fused_groups(layers, with_experts=False).values():
        ends = [
            float(end) for layer in group for end in extremes(model.get_parameter(layer.weight)).nan_to_num(0, 0, 0)
        ]
        found |= {layer.weight: (min(ends), max(ends)) for layer in group}
    return found


def _keeps_a_cache(model: Any, attention: str) -> bool:
    """Of a bare module nothing is known, so all its attention counts."""
    if not is_pretrained(model):
        return True
    decoder = next((name for name, module in model.named_modules() if module is model.get_decoder()), "")
    return bool(model.can_generate()) and inside(attention, decoder)


def _what_is_rounded(asked: SchemeOptions, chosen: list[Layer], layers: list[Layer]) -> str:
    scheme, parts = asked.scheme, []
    if chosen and scheme.name != asked.rest.format:
        inputs = f", and their inputs to {activations_name(scheme.activations)}" if scheme.activations else ""
        parts.append(f"The weights of {parts_text(chosen)} were rounded to the nearest {scheme.weights.name}{inputs}.")
    elif chosen and scheme.activations:
        parts.append(f"The inputs of {parts_text(chosen)} were rounded to {activations_name(scheme.activations)}.")
    if scheme.kv_cache:
        parts.append(f"Keys and values were rounded to {activations_name(scheme.kv_cache)}.")
    if asked.rest is IN_FP32:
        wide = sorted(set(layers) - set(chosen), key=lambda layer: layer.part.rank)
        including = f", including {parts_text(wide)}" if wide else ""
        parts.append(f"All else stayed in fp32{including}. Computing in fp16 or bf16 needs a separate trace.")
    return " ".join(parts)
