"""One model on its way to being quantised: its layers, their scores, and any mix of them rounded and measured."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from numstab_core.analyses.quantize.calibration_data import MOST_CALIBRATED, calibration_data
from numstab_core.analyses.quantize.containers.container import Container
from numstab_core.analyses.quantize.layer_scoring import harms_of, round_with_feedback
from numstab_core.analyses.quantize.own_text import own_text
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerScores, harm_of
from numstab_core.analyses.trace.calibration import fused_ranges, run_calibration
from numstab_core.backends.torch.interception.sampling import LayerSamples, ProductKeeper, sampled_bytes
from numstab_core.backends.torch.memory import give_back_memory
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.remembered_run import RememberedRun
from numstab_core.backends.torch.side_by_side import side_by_side
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import evaluate, measure
from numstab_core.engine.executable import Outputs
from numstab_core.engine.precision import IN_FP32, LayerFormats, Precision
from numstab_core.engine.quantised_layers import Calibration, Layer, with_tied_names
from numstab_core.engine.schemes import is_calibrated
from numstab_core.exporters.libraries import check_libraries
from numstab_core.models.inputs.prompt import DataPath
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.outcome import Outcome
from numstab_core.tensors.converting.format_patterns import KEEP

_Choice = tuple[Layer, str]  # a layer, and the name of one of the formats that it may get
_BATCHES_BETWEEN_TRIMS = 8  # taking memory back from the system costs a fifth of a batch's time


class Quantizer:
    """Scores one model's layers, and rounds and measures any mix of them. `quantize` and Trade-offs use it.

    Making one runs nothing, and raises NumstabError if nothing could be written. `scratch` is an empty folder, and
    `template` a GGUF file of the same model.
    """

    def __init__(
        self, model: LoadedModel, settings: QuantizeSettings, scratch: Path, template: DataPath | None = None
    ) -> None:
        if not is_pretrained(model.module):
            raise NumstabError(
                f"{model.label} is not a transformers model, so nothing could load it quantised. Use `trace` instead."
            )
        model.check_has_no_adapter()
        model.check_whole()
        self.model = model
        self.settings = settings
        self.reference = model.torch_model
        self._scratch = scratch

        self.container = _container_for(model, settings, template)
        self.groups = self.container.groups
        self.sizes = self.container.sizes()
        self.data = calibration_data(model.batches, self._most_tokens())
        self.held_out_run = RememberedRun(self.reference, self.data.held_out)
        self._samples = LayerSamples(scratch, self._all_layers(), self.container.ties)
        self._own_text: list[Batch] = []
        self._rounded: dict[_Choice, LayerFormats] = {}

    def _all_layers(self) -> list[Layer]:
        return [layer for layers in self.groups.values() for layer in layers]

    def _most_tokens(self) -> int:
        """How many tokens to calibrate on, so that their samples take at most half of the free disk."""
        bytes_for_a_token = sum(map(sampled_bytes, self._all_layers()))
        fitting = shutil.disk_usage(self._scratch).free // (2 * bytes_for_a_token)
        return max(min(fitting, MOST_CALIBRATED), 1)

    def sample(self, progress: Progress) -> None:
        """Keep each layer's inputs and gradients, from one backward pass for each batch. It is done only once."""
        if self._samples.shares:
            return
        if self.model.task.style.continues:
            progress(0, "Having the model write text of its own")
            self._own_text = own_text(self.reference, like=self.data.calibration[0])
        batches = [*self._own_text, *self.data.calibration]
        for index, batch in enumerate(batches):
            progress(index / len(batches), f"Running input {index + 1:,} of {len(batches):,}, forwards and backwards")
            self._sample_one(batch, seed=index)
            if (len(batches) - 1 - index) % _BATCHES_BETWEEN_TRIMS == 0:
                give_back_memory()

    def _sample_one(self, batch: Batch, seed: int) -> None:
        task, label = self.model.task, self.model.label

        def probe(outputs: Outputs) -> list[tuple[Any, Any]]:
            scorer = task.scorer(outputs, [batch])
            return scorer.probe(outputs, seed, kl_alone=scorer.extent.are_logits)

        recording = self.reference.record([batch], probe, partial(ProductKeeper, self._samples.names))
        scorer = task.scorer(recording.outputs, [batch])
        if not scorer.finite:
            raise NumstabError(f"The output of {label} is not finite in fp32, so no layer can be scored.")
        if recording.why_no_gradients:
            raise NumstabError(f"The layers of {label} cannot be scored, since {recording.why_no_gradients}.")
        self._samples.add(recording.reference, scorer.weight)

    def scores(self, progress: Progress) -> LayerScores:
        """Each group's size and estimated harm in each format."""
        self.sample(stage_progress(progress, 0, 0.5))
        sized = self.sizes
        idle = [
            name for name, layers in self.groups.items() if not any(self._samples.has(each.weight) for each in layers)
        ]
        harms = self._harms([name for name in self.groups if name not in idle], stage_progress(progress, 0.5, 0.95))
        groups = {  # unknown is not harmless, so an idle group can only stay as it is
            name: replace(group, sizes={KEEP: group.sizes[KEEP]}) if name in idle else replace(group, harms=harms[name])
            for name, group in sized.groups.items()
        }
        if not any(group.takes_a_format for group in groups.values()):
            raise NumstabError(f"The inputs reach none of the layers of {self.model.label} that can be quantised.")
        progress(0.95, f"Running the model as it is, in {sized.dtype}")
        arithmetic = self.container.arithmetic
        if arithmetic == IN_FP32:  # it is exact, so one batch shows as much as all
            floor = measure(self.reference, self.reference, self.model.task, self.data.held_out[:1])
        else:
            floor = self.measure(arithmetic)
        if not floor.scored:
            raise NumstabError(
                f"{self.model.label} gives {floor.status.summary} in {sized.dtype}, before any layer is quantised. "
                "`numstab trace` finds the cause."
            )
        notes = [*sized.notes, str(self.data), *self.model.notes]
        if self._own_text:
            notes.append("Scoring and rounding also saw a little text that the model wrote itself.")
        if idle:
            notes.append(
                f"Left unquantised, as no input reaches them: {counted(len(idle), 'layer')}, such as {idle[0]}."
            )
        return replace(sized, groups=groups, floor=harm_of(floor), logits=floor.extent.are_logits, notes=tuple(notes))

    def _harms(self, group_names: Sequence[str], progress: Progress) -> dict[str, dict[str, float]]:
        """The harm of each of these groups in each format that it can take."""
        group_of = {layer: name for name in group_names for layer in self.groups[name]}
        choices = {
            layer: {name: self._formats(group, layer, name) for name in self.sizes.groups[group].sizes if name != KEEP}
            for layer, group in group_of.items()
        }

        def score(layer: Layer) -> dict[str, float]:
            return harms_of(layer, self._weight(layer), self._samples, choices[layer], self.settings.rounding == "gptq")

        harms = {name: Counter[str]() for name in group_names}
        with closing(side_by_side(score, list(choices))) as results:
            for index, layer in enumerate(choices):
                progress(index / len(choices), f"Scoring {layer.name}")
                harms[group_of[layer]].update(next(results))
        return {name: dict(by_format) for name, by_format in harms.items()}

    def _weight(self, layer: Layer) -> Tensor:
        return self.reference.wide_module.get_parameter(layer.weight)

    @cached_property
    def _calibration(self) -> Calibration:
        schemes = list(self.settings.schemes.values())
        if any(is_calibrated(scheme.activations) for scheme in schemes):
            _, calibration = run_calibration(self.reference, self.data.calibration, schemes)
            return calibration
        formats = (scheme.weights for scheme in schemes)
        return Calibration(weights=fused_ranges(self.reference.wide_module, self._all_layers(), formats))

    def _formats(self, group_name: str, layer: Layer, scheme_name: str) -> LayerFormats:
        return self.container.formats_of(group_name, layer, scheme_name, self._calibration)

    def rounded(self, mix: Mapping[str, str], progress: Progress) -> Precision:
        """Round the layers as `mix` says, which has a format for each group. A layer is rounded to each format once."""
        chosen = [(name, layer) for name, layers in self.groups.items() for layer in layers if mix[name] != KEEP]
        new = {
            (layer, mix[name]): self._formats(name, layer, mix[name])
            for name, layer in chosen
            if (layer, mix[name]) not in self._rounded
        }
        self._rounded |= self._with_feedback(new, progress) if self.settings.rounding == "gptq" else new
        layers = {layer.weight: self._rounded[layer, mix[name]] for name, layer in chosen}
        return replace(self.container.arithmetic, layers=with_tied_names(layers, self.container.ties))

    def _with_feedback(
        self, nearest: Mapping[_Choice, LayerFormats], progress: Progress
    ) -> dict[_Choice, LayerFormats]:
        """Round these layers with error feedback, into files in the scratch folder."""
        stored = {
            choice: replace(formats, rounded_in=str(self._scratch / f"rounded-{number}"))
            for number, (choice, formats) in enumerate(nearest.items(), len(self._rounded))
        }

        def round_layer(choice: _Choice) -> None:
            layer, _ = choice
            round_with_feedback(layer, self._weight(layer), self._samples, stored[choice])

        with closing(side_by_side(round_layer, list(stored))) as results:
            for index, (layer, _) in enumerate(stored):
                progress(index / len(stored), f"Rounding {layer.name}")
                next(results)
        return stored

    def measure(self, precision: Precision) -> Outcome:
        """The figures on the held-out inputs."""
        give_back_memory()
        candidates = [self.reference.under(precision)]
        task, batches = self.model.task, self.data.held_out
        (evaluation,) = evaluate(
            self.reference, candidates, task, batches, generate=False, reference_run=self.held_out_run
        )
        return evaluation.outcome()


def _container_for(model: LoadedModel, settings: QuantizeSettings, template: DataPath | None) -> Container:
    """Each is imported only here, since it needs an extra of its own."""
    check_libraries(for_gguf=settings.is_for_gguf)
    if settings.is_for_gguf:
        from numstab_core.analyses.quantize.containers.gguf_file import GgufContainer

        return GgufContainer(model, settings, template)
    from numstab_core.analyses.quantize.containers.folder import FolderContainer

    return FolderContainer(model, settings)
