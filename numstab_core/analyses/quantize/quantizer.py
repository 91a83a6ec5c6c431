"""One model on its way to a quantised folder: its layers, their scores, and any mix of them rounded and measured."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from numstab_core.analyses.quantize import calibration_split
from numstab_core.analyses.quantize.layer_scoring import harms_of, round_with_feedback
from numstab_core.analyses.quantize.own_text import own_text
from numstab_core.analyses.quantize.quantize_options import Settings
from numstab_core.analyses.quantize.scores import LayerGroup, LayerScores
from numstab_core.analyses.quantize.writable_groups import writable_groups
from numstab_core.analyses.trace.calibration import calibrated, fused_ranges
from numstab_core.backends.torch.interception.sampling import BYTES_OF_A_VALUE, ProductKeeper, Samples
from numstab_core.backends.torch.memory import CPU, give_back_memory
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, part_of
from numstab_core.engine.evaluate import outcome_of
from numstab_core.engine.executable import Outputs
from numstab_core.engine.precision import IN_FP32, LayerFormats, Precision, expand_recipe
from numstab_core.engine.quantised_layers import Calibration, Layer, LayerKind, formats_of
from numstab_core.engine.schemes import is_calibrated
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout, bytes_of, format_for
from numstab_core.models.sources.stored_weights import main_format
from numstab_core.models.sources.subject import StoredModel, Subject
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.results.outcome import Outcome
from numstab_core.results.vocabulary import Recipe
from numstab_core.tensors.converting.format_patterns import KEEP

_BF16 = FORMATS["bf16"]


class Quantizer:
    """Making one runs nothing, and raises NumstabError if no folder could come of it. `scratch` is an empty folder."""

    def __init__(self, subject: Subject, settings: Settings, scratch: Path) -> None:
        if not is_pretrained(subject.model):
            raise NumstabError(
                f"{subject.label} is not a Hugging Face model, so nothing could load it quantised. Use `trace` instead."
            )
        if getattr(subject.model, "peft_config", None):
            raise NumstabError(f"{subject.label} has an adapter. Merge it into its base, and quantise the result.")
        subject.check_whole()
        self.subject, self.settings, self._scratch = subject, settings, scratch
        origin = subject.origin or StoredModel(None, main_format(subject.model.parameters()))
        runner = TorchRunner(subject, CPU)
        self.contents = CheckpointLayout(
            subject.model, origin, _BF16 if settings.needs_bf16 else origin.dtype, tuple(settings.schemes.values())
        )
        self.scale_type = _BF16 if self.contents.dtype is FP32 else self.contents.dtype
        self.rest = IN_FP32 if self.contents.dtype is FP32 else expand_recipe(Recipe.LOAD, self.contents.dtype.name)
        self.groups, self.notes = writable_groups(self.contents, settings, subject.label)
        self.split = calibration_split.split(subject.batches, self._most_tokens())
        self._calibrating, self.held_out = map(runner.with_batches, (self.split.calibration, self.split.held_out))
        self._samples = Samples(scratch, [layer.weight for group in self.groups.values() for layer in group])
        self._written: list[Batch] = []
        self._rounded: dict[tuple[Layer, str], LayerFormats] = {}

    def _most_tokens(self) -> int:
        """Their samples take at most half of the free disk."""
        values = sum(sum(layer.matrices[1:]) for group in self.groups.values() for layer in group)
        return max(
            min(
                shutil.disk_usage(self._scratch).free // (2 * BYTES_OF_A_VALUE * values),
                calibration_split.MOST_CALIBRATED,
            ),
            1,
        )

    def sizes(self) -> LayerScores:
        """Scores that have no harms yet."""
        groups, contents = {}, self.contents
        for name, layers in self.groups.items():
            fitted = {own: format_for(layers, scheme.weights) for own, scheme in self.settings.schemes.items()}
            sizes = {
                own: sum(bytes_of(layer, to, self.scale_type) for layer in layers) for own, to in fitted.items() if to
            }
            wide = sum(
                layer.size * contents.type_of(contents.model.get_parameter(layer.weight)).itemsize for layer in layers
            )
            groups[name] = LayerGroup(sum(layer.size for layer in layers), {KEEP: wide} | sizes, {})
        others = contents.other_bytes([layer for layers in self.groups.values() for layer in layers])
        stored = replace(contents, dtype=contents.origin.dtype).other_bytes([])
        types = contents.dtype.name, contents.origin.dtype.name
        return LayerScores(self.settings, groups, others, stored, *types, notes=tuple(self.notes))

    def sample(self, progress: Progress) -> None:
        """One backward pass for each batch, with a probe of its own."""
        if self._samples.shares:
            return
        progress(0, "Having the model write text of its own")
        self._written = own_text(self._calibrating) if self.subject.task.style.continues else []
        batches = [*self._written, *self.split.calibration]
        for number, batch in enumerate(batches):
            progress(number / len(batches), f"Running input {number + 1:,} of {len(batches):,}, forwards and backwards")
            self._sample_one(batch, seed=number)
            give_back_memory()

    def _sample_one(self, batch: Batch, seed: int) -> None:
        task, label, runner = self.subject.task, self.subject.label, self._calibrating.with_batches([batch])

        def probe(outputs: Outputs) -> list[tuple[Any, Any]]:
            scorer = task.scorer(outputs, [batch])
            return scorer.probe(outputs, seed, kl_alone=scorer.extent.are_logits)

        reference = runner.record_reference(probe, partial(ProductKeeper, self._samples.names))
        if not (scorer := task.scorer(reference.outputs, [batch])).finite:
            raise NumstabError(f"The output of {label} is not finite in fp32, so no layer can be scored.")
        if not reference.differentiable or not runner.recorded:
            raise NumstabError(f"{label} cannot be differentiated, so its layers cannot be scored.")
        self._samples.add(runner.recorded, scorer.extent.rows or scorer.extent.values)

    def scores(self, progress: Progress) -> LayerScores:
        self.sample(part_of(progress, 0, 0.5))
        found, groups, idle = self.sizes(), {}, list[str]()
        for index, (name, layers) in enumerate(self.groups.items()):
            progress(0.5 + 0.45 * index / len(self.groups), f"Scoring {name}")
            group, harms = found.groups[name], Counter[str]()
            if not any(self._samples.has(layer.weight) for layer in layers):  # unknown is not harmless
                groups[name], idle = replace(group, sizes={KEEP: group.sizes[KEEP]}), [*idle, name]
                continue
            for layer in layers:
                choices = {own: self._formats(name, layer, own) for own in group.sizes if own != KEEP}
                weight, with_feedback = (
                    self.held_out.model.get_parameter(layer.weight),
                    self.settings.rounding == "gptq",
                )
                harms.update(harms_of(layer, weight, self._samples, choices, with_feedback))
            groups[name] = replace(group, harms=dict(harms))
        progress(0.95, f"Running the model as it is, in {found.dtype}")
        if not (floor := self.measure({})).scored:
            raise NumstabError(
                f"{self.subject.label} gives {floor.status.summary} in {found.dtype}, before any layer is quantised. "
                "`numstab trace` finds the cause."
            )
        notes = [*self.notes, str(self.split), *self.subject.notes]
        notes += ["Scoring and rounding also saw a little text that the model wrote itself."] * bool(self._written)
        if idle:
            notes.append(
                f"Left unquantised, as no input reaches them: {counted(len(idle), 'layer')}, such as {idle[0]}."
            )
        return replace(found, groups=groups, floor=harm_of(floor), logits=floor.extent.are_logits, notes=tuple(notes))

    @cached_property
    def _calibration(self) -> Calibration:
        schemes = list(self.settings.schemes.values())
        if any(is_calibrated(scheme.activations) for scheme in schemes):
            return calibrated(self._calibrating, schemes)[1]
        return Calibration(
            weights=fused_ranges(self._calibrating.model, self.contents.layers, (each.weights for each in schemes))
        )

    def _formats(self, group: str, layer: Layer, name: str) -> LayerFormats:
        scheme = self.settings.schemes[name]
        weights = format_for(self.groups[group], scheme.weights)
        assert weights
        activations = (
            None if layer.part is LayerKind.EXPERTS else scheme.activations
        )  # transformers would not round them
        if activations and is_calibrated(activations) and layer.weight not in self._calibration.inputs:
            activations = None
        return formats_of(
            layer, replace(scheme, weights=weights, activations=activations), self._calibration, self.scale_type
        )

    def _layers_of(self, mix: Mapping[str, str]) -> Iterator[tuple[str, Layer]]:
        return ((name, layer) for name, layers in self.groups.items() for layer in layers if mix[name] != KEEP)

    def rounded(self, mix: Mapping[str, str], progress: Progress) -> dict[Layer, LayerFormats]:
        """`mix` has a format for each group. A layer is rounded to each format once."""
        chosen = list(self._layers_of(mix))
        for index, (group, layer) in enumerate(chosen):
            if (key := (layer, mix[group])) not in self._rounded:
                formats = self._formats(group, layer, mix[group])
                if self.settings.rounding == "gptq":
                    progress(index / len(chosen), f"Rounding {layer.name}")
                    formats = replace(formats, rounded_in=str(self._scratch / f"rounded-{len(self._rounded)}"))
                    round_with_feedback(layer, self.held_out.model.get_parameter(layer.weight), self._samples, formats)
                self._rounded[key] = formats
        return {layer: self._rounded[layer, mix[group]] for group, layer in chosen}

    def measure(self, formats: Mapping[Layer, LayerFormats]) -> Outcome:
        """On the held-out inputs, computing as the folder's model will."""
        give_back_memory()
        precision: Precision = replace(self.rest, layers={layer.weight: own for layer, own in formats.items()})
        return outcome_of(self.held_out, self.subject.task, precision)


def harm_of(outcome: Outcome) -> float:
    """In the terms of the scores."""
    return (outcome.kl or 0.0) if outcome.scored and outcome.extent.are_logits else outcome.harm
