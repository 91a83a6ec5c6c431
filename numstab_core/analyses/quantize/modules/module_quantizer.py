"""The Quantizer for a transformers model, whose layers are scored by their gradients."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from numstab_core.analyses.quantize.calibration_data import MOST_CALIBRATED
from numstab_core.analyses.quantize.containers.container import Container
from numstab_core.analyses.quantize.modules.layer_scoring import harms_of, round_with_feedback
from numstab_core.analyses.quantize.modules.own_text import own_text
from numstab_core.analyses.quantize.quantize_options import FileKind, QuantizeSettings
from numstab_core.analyses.quantize.quantizer import Job, Quantizer
from numstab_core.analyses.quantize.scores import LayerGroup
from numstab_core.backends.torch.interception.layers.sampling import LayerSamples, ProductKeeper, sampled_bytes
from numstab_core.backends.torch.layers.calibration import fused_ranges
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.allocator import give_back_memory
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Outputs
from numstab_core.engine.precision import LayerFormats
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer
from numstab_core.engine.quantising.schemes import is_calibrated
from numstab_core.exporters.libraries import check_libraries
from numstab_core.models.inputs.prompt import DataPath
from numstab_core.models.sources.cluster_workers import ClusterWorkers
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.tensors.converting.format_patterns import KEEP

_BATCHES_BETWEEN_TRIMS = 8  # taking memory back from the system costs a fifth of a batch's time


class ModuleQuantizer(Quantizer):
    """Writes a folder or a GGUF file. `template` is a GGUF file of the same model."""

    def __init__(
        self,
        model: LoadedModel,
        settings: QuantizeSettings,
        scratch: Path,
        workers: ClusterWorkers | None,
        template: DataPath | None = None,
    ) -> None:
        if not is_pretrained(model.module):
            raise NumstabError(
                f"{model.label} is not a transformers model, so nothing could load it quantised. Use `trace` instead."
            )
        model.check_has_no_adapter()
        model.check_whole()
        container = _container_for(model, settings, template)
        layers = [layer for group in container.groups.values() for layer in group]
        super().__init__(model, settings, container, scratch, _most_tokens(layers, scratch), workers)
        self._torch_model = model.torch_model
        self._samples = LayerSamples(scratch, layers, container.ties)

    def sample(self, progress: Progress) -> None:
        """Keep each layer's inputs and gradients, from one backward pass for each batch."""
        if self._samples.shares:
            return
        batches = self.data.calibration
        if self.model.task.style.continues:
            progress(0, "Having the model write text of its own")
            batches = [*own_text(self._torch_model, like=batches[0]), *batches]
        if len(batches) > len(self.data.calibration):
            self.notes.append("Scoring and rounding also saw a little text that the model wrote itself.")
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

        recording = self._torch_model.record([batch], probe, partial(ProductKeeper, self._samples.names))
        scorer = task.scorer(recording.outputs, [batch])
        if not scorer.finite:
            raise NumstabError(f"The output of {label} is not finite in fp32, so no layer can be scored.")
        if recording.why_no_gradients:
            raise NumstabError(f"The layers of {label} cannot be scored, since {recording.why_no_gradients}.")
        self._samples.add(recording.reference, scorer.weight)

    def _is_reached(self, layer: Layer) -> bool:
        return self._samples.has(layer.weight)

    def _scored(self, group_names: Sequence[str], progress: Progress) -> dict[str, LayerGroup]:
        group_of = {layer: name for name in group_names for layer in self.groups[name]}
        choices = {
            layer: {name: self._formats(group, layer, name) for name in self.sizes.groups[group].sizes if name != KEEP}
            for layer, group in group_of.items()
        }

        with_feedback = self.settings.rounding == "gptq"
        jobs = [partial(_score, layer, self._samples.only(layer), choices[layer], with_feedback) for layer in choices]
        harms = {name: Counter[str]() for name in group_names}
        with self._results_of(jobs) as results:
            for index, layer in enumerate(choices):
                progress(index / len(choices), f"Scoring {layer.name}")
                harms[group_of[layer]].update(next(results))
        return {name: replace(self.sizes.groups[name], harms=dict(harms[name])) for name in group_names}

    @cached_property
    def _calibration(self) -> Calibration:
        schemes = list(self.settings.schemes.values())
        if any(is_calibrated(scheme.activations) for scheme in schemes):
            _, calibration = self._torch_model.calibrate(self.data.calibration, schemes)
            return calibration
        formats = (scheme.weights for scheme in schemes)
        return Calibration(weights=fused_ranges(self._torch_model.wide_module, self.layers, formats))

    def _rounding_job(self, layer: Layer, formats: LayerFormats) -> Job[LayerFormats]:
        return partial(_round, layer, self._samples.only(layer), formats)


def _weight(model: LoadedModel, layer: Layer) -> Tensor:
    return model.torch_model.wide_module.get_parameter(layer.weight)


def _score(
    layer: Layer, samples: LayerSamples, choices: Mapping[str, LayerFormats], with_feedback: bool, model: LoadedModel
) -> dict[str, float]:
    return harms_of(layer, _weight(model, layer), samples, choices, with_feedback)


def _round(layer: Layer, samples: LayerSamples, formats: LayerFormats, model: LoadedModel) -> LayerFormats:
    round_with_feedback(layer, _weight(model, layer), samples, formats)
    return formats


def _most_tokens(layers: Sequence[Layer], scratch: Path) -> int:
    """How many tokens to calibrate on, so that their samples take at most half of the free disk."""
    fitting = shutil.disk_usage(scratch).free // (2 * sum(map(sampled_bytes, layers)))
    return max(min(fitting, MOST_CALIBRATED), 1)


def _container_for(model: LoadedModel, settings: QuantizeSettings, template: DataPath | None) -> Container:
    """Each is imported only here, since it needs an extra of its own."""
    is_for_gguf = settings.file_kind is FileKind.GGUF
    check_libraries(for_gguf=is_for_gguf)
    if is_for_gguf:
        from numstab_core.analyses.quantize.containers.gguf_file import GgufContainer

        return GgufContainer(model, settings, template)
    from numstab_core.analyses.quantize.containers.folder import FolderContainer

    return FolderContainer(model, settings)
