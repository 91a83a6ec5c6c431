"""Turns a quantisation scheme into the Precision of one model, by running it to find its layers and their ranges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.engine.precision import IN_FP32, IN_TF32, Precision, expand_recipe
from numstab_core.engine.quantising.quantised_layers import (
    Calibration,
    Layer,
    parts_text,
    precision_of,
    quantised_names,
    refitted_notes,
)
from numstab_core.engine.quantising.schemes import PRESETS, Scheme, activations_name, is_calibrated, parse_scheme
from numstab_core.models.inputs.hold_out import hold_out
from numstab_core.numerics.formats import FP32, MODEL_FORMATS, TF32
from numstab_core.numerics.scaled.grid import Range
from numstab_core.numerics.scaled.targets import GGML_FORMATS
from numstab_core.results.vocabulary import Recipe

_MOST_CALIBRATED = 64  # batches


@dataclass(frozen=True)
class SchemeOptions:
    """A scheme as it is asked for, before anything is known of the model."""

    scheme: Scheme
    keep: tuple[str, ...] = ()  # patterns for the layers and KV caches that stay unquantised
    rest: Precision = IN_FP32  # how all that the scheme does not quantise is run

    @property
    def title(self) -> str:
        if self.keep:
            return f"{self.scheme.title} (keep {', '.join(self.keep)})"
        return self.scheme.title

    @property
    def rounds_layers(self) -> bool:
        """Whether it quantises any weights or inputs. If not, it is about the KV cache alone."""
        return self.scheme.name != self.rest.format or self.scheme.activations is not None


def candidate_of(
    format: str, recipe: str, activations: str | None = None, kv_cache: str | None = None, keep: Sequence[str] = ()
) -> Precision | SchemeOptions:
    """Turn a trace's options into its candidate. A model computes in fp16 or bf16, and is quantised otherwise.

    A scheme has yet to be calibrated on the model, so it comes back as `SchemeOptions`.
    """
    scheme = parse_scheme(format, activations, kv_cache)
    patterns = patterns_in(keep)
    if scheme.name == TF32.name and not (patterns or scheme.activations or scheme.kv_cache):
        return IN_TF32
    if scheme.name not in MODEL_FORMATS:
        if recipe != Recipe.CAST:
            raise NumstabError(f"A recipe is a way to compute in fp16 or bf16, so {scheme.name} takes none.")
        return SchemeOptions(scheme, patterns)
    if patterns and not (scheme.activations or scheme.kv_cache):
        raise NumstabError(f"keep is for quantised layers. To keep modules out of {scheme.name}, use `numstab plan`.")
    rest = expand_recipe(recipe, scheme.name)
    return SchemeOptions(scheme, patterns, rest) if scheme.activations or scheme.kv_cache else rest


def patterns_in(keep: str | Sequence[str]) -> tuple[str, ...]:
    """The patterns of a `keep` argument, which may be a single one."""
    patterns = [keep] if isinstance(keep, str) else keep or ()
    return tuple(str(pattern).strip() for pattern in patterns)


@dataclass(frozen=True)
class CalibratedScheme:
    """A scheme on one model. Remedies are made by changing its fields."""

    asked: SchemeOptions
    all_layers: list[Layer]  # of the model
    calibration: Calibration
    is_served: bool  # it must also hold with the rest of the model in 16 bits
    further_notes: tuple[str, ...] = ()

    @cached_property
    def _quantised_names(self) -> set[str]:
        usually: dict[str, bool] = {}
        if self.asked.rounds_layers:
            usually |= {layer.weight: layer.part.is_usually_quantised for layer in self.all_layers}
        if self.asked.scheme.kv_cache:
            usually |= dict.fromkeys(self.calibration.caches, True)
        return quantised_names(usually, self.asked.keep)

    @property
    def layers(self) -> list[Layer]:
        """The layers that are quantised."""
        return [layer for layer in self.all_layers if layer.weight in self._quantised_names]

    @property
    def caches(self) -> dict[str, tuple[Range, Range]]:
        """The ranges of the keys and values that are quantised, by attention module."""
        return {name: ranges for name, ranges in self.calibration.caches.items() if name in self._quantised_names}

    @property
    def precision(self) -> Precision:
        calibration = replace(self.calibration, caches=self.caches)
        return precision_of(self.asked.scheme, self.layers, calibration, self.asked.rest)

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences for the evidence."""
        return _what_is_rounded(self), *self.further_notes

    def with_rest(self, rest: Precision) -> "CalibratedScheme":
        return replace(self, asked=replace(self.asked, rest=rest))


def calibrate_schemes(
    model: BackendModel, batches: Sequence[Batch], asked: Sequence[SchemeOptions]
) -> list[CalibratedScheme]:
    """Find the layers that each scheme quantises, and the scales that it fixes beforehand.

    Such scales come from some of the batches only, so that the rest can exceed them.
    """
    schemes = [options.scheme for options in asked]
    seen = hold_out(batches, every=2).seen[: _MOST_CALIBRATED if any(map(_has_fixed_scales, schemes)) else 1]
    layers, calibration = model.calibrate(seen, schemes)
    calibrated_on = "this same input, so the result is optimistic"
    if len(batches) > 1:
        calibrated_on = f"{len(seen):,} of the {counted(len(batches), 'input')}"

    results = []
    for options in asked:
        scheme = options.scheme
        calibrated = CalibratedScheme(options, layers, calibration, _is_served(options, model))
        _check_applies(calibrated)
        notes = refitted_notes((layer, scheme.weights) for layer in calibrated.layers)
        if _has_fixed_scales(scheme):
            notes.append(f"Fixed scales were calibrated on {calibrated_on}.")
        results.append(replace(calibrated, further_notes=tuple(notes)))
    return results


def _is_served(options: SchemeOptions, model: BackendModel) -> bool:
    """Whether it is a server's scheme, or a model that servers load. ONNX runtimes and llama.cpp compute in fp32."""
    names_its_arithmetic = options.rest is not IN_FP32 or options.scheme.name in (FP32.name, TF32.name)
    if names_its_arithmetic or model.is_graph or options.scheme.name in GGML_FORMATS:
        return False
    return options.scheme.name in PRESETS or Recipe.LOAD in model.recipes


def _has_fixed_scales(scheme: Scheme) -> bool:
    return is_calibrated(scheme.activations) or is_calibrated(scheme.kv_cache)


def _check_applies(calibrated: CalibratedScheme) -> None:
    scheme = calibrated.asked.scheme
    if scheme.kv_cache and not calibrated.calibration.caches:
        raise NumstabError("The model has no attention that would keep keys and values, so it has no KV cache.")
    if not calibrated.layers and not scheme.kv_cache:
        raise NumstabError(f"No linear layer, convolution or expert is left to put in {scheme.name}.")


def _what_is_rounded(calibrated: CalibratedScheme) -> str:
    """A note for the evidence, on what the scheme rounded and what it left."""
    asked = calibrated.asked
    scheme = asked.scheme
    chosen = calibrated.layers
    sentences = []
    if chosen and scheme.name != asked.rest.format:
        inputs = f", and their inputs to {activations_name(scheme.activations)}" if scheme.activations else ""
        sentences.append(
            f"The weights of {parts_text(chosen)} were rounded to the nearest {scheme.weights.name}{inputs}."
        )
    elif chosen and scheme.activations:
        sentences.append(f"The inputs of {parts_text(chosen)} were rounded to {activations_name(scheme.activations)}.")
    if scheme.kv_cache:
        spared = len(calibrated.calibration.caches) - len(calibrated.caches)
        exception = f", except in {counted(spared, 'layer')}" if spared else ""
        sentences.append(f"Keys and values were rounded to {activations_name(scheme.kv_cache)}{exception}.")
    if asked.rest is IN_FP32:
        wide = sorted(set(calibrated.all_layers) - set(chosen), key=lambda layer: layer.part.rank)
        including = f", including {parts_text(wide)}" if wide else ""
        sentences.append(f"All else stayed in fp32{including}.")
        if not calibrated.is_served:
            sentences.append("Computing in fp16 or bf16 needs a separate trace.")
    elif scheme.name != asked.rest.format:
        sentences.append(f"All else ran in {asked.rest.format}.")
    return " ".join(sentences)
