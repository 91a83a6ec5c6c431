"""One model on its way to being quantised: its layers, their scores, and any mix of them rounded and measured."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from numstab_core.analyses.quantize.calibration_data import calibration_data
from numstab_core.analyses.quantize.containers.container import Container
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerGroup, LayerScores, harm_of
from numstab_core.backends.torch.layers.side_by_side import side_by_side
from numstab_core.base.allocator import give_back_memory
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import measure
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import IN_FP32, LayerFormats, Precision
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer, with_tied_names
from numstab_core.models.sources.cluster_workers import ClusterWorkers, Sides
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.tensors.converting.format_patterns import KEEP

Result = TypeVar("Result")
Job = Callable[[LoadedModel], Result]  # work on one layer, which can be sent to a worker
_Choice = tuple[Layer, str]  # a layer, and the name of one of the formats that it may get


class Quantizer(ABC):
    """Scores one model's layers, and rounds and measures any mix of them. `quantize` and Trade-offs use it.

    Making one runs nothing, and raises NumstabError if nothing could be written. `scratch` is an empty folder.
    """

    def __init__(
        self,
        model: LoadedModel,
        settings: QuantizeSettings,
        container: Container,
        scratch: Path,
        most_tokens: int,
        workers: ClusterWorkers | None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.reference = model.executable
        self.reference.keep_outputs()
        self.container = container
        self.groups = container.groups
        self.layers = [layer for layers in self.groups.values() for layer in layers]
        self.sizes = container.sizes()
        self.data = calibration_data(model.batches, most_tokens)
        self.notes = [*self.sizes.notes, str(self.data), *model.notes]
        self._scratch = scratch
        self._workers = workers
        self._rounded: dict[_Choice, LayerFormats] = {}

    @abstractmethod
    def sample(self, progress: Progress) -> None:
        """Run the calibration inputs, and keep what scoring and rounding need of each layer. It is done only once."""

    @abstractmethod
    def _is_reached(self, layer: Layer) -> bool:
        """Whether any of those inputs has met the layer."""

    @abstractmethod
    def _scored(self, group_names: Sequence[str], progress: Progress) -> dict[str, LayerGroup]:
        """These groups, with their harm in each format that they can take."""

    @property
    @abstractmethod
    def _calibration(self) -> Calibration:
        """The ranges for scales that are fixed beforehand."""

    @abstractmethod
    def _rounding_job(self, layer: Layer, formats: LayerFormats) -> Job[LayerFormats]:
        """The job that rounds a layer into the place that `formats` names, and gives the formats it then runs in."""

    def _results_of(self, jobs: Sequence[Job[Result]]) -> AbstractContextManager[Iterator[Result]]:
        """Each job's result in order, from the cluster's workers or else from this machine's cores."""
        if self._workers:
            return closing(self._workers.results_of(partial(_on_the_model, job) for job in jobs))
        return closing(side_by_side(lambda job: job(self.model), jobs))

    def scores(self, progress: Progress, with_estimates: bool = True) -> LayerScores:
        """Each group's size in each format, and its estimated harm there."""
        self.sample(stage_progress(progress, 0, 0.5))
        sized = self.sizes
        idle = [name for name, layers in self.groups.items() if not any(map(self._is_reached, layers))]
        if len(idle) == len(self.groups):
            raise NumstabError(f"The inputs reach none of the layers of {self.model.label} that can be quantised.")
        reached = {name: sized.groups[name] for name in self.groups if name not in idle}
        scored = self._scored(list(reached), stage_progress(progress, 0.5, 0.95)) if with_estimates else reached
        groups = {  # unknown is not harmless, so an idle group can only stay as it is
            name: scored.get(name) or replace(group, sizes={KEEP: group.sizes[KEEP]})
            for name, group in sized.groups.items()
        }

        progress(0.95, f"Running the model as it is, in {sized.dtype}")
        arithmetic = self.container.arithmetic
        if arithmetic == IN_FP32:  # it is exact, so one batch shows as much as all
            floor = measure(self.reference, self.reference, self.model.task, self.data.held_out[:1])
        else:
            floor = self.measure(arithmetic)
        if not floor.scored:
            raise NumstabError(
                f"{self.model.label} gives {floor.status.summary} in {sized.dtype}, before any layer is quantised. "
                "`numstab trace` finds the cause. If that is an overflow in fp16, convert the model to bf16 first."
            )
        notes = list(self.notes)
        if idle:
            notes.append(
                f"Left unquantised, as no input reaches them: {counted(len(idle), 'layer')}, such as {idle[0]}."
            )
        return replace(sized, groups=groups, floor=harm_of(floor), logits=floor.extent.are_logits, notes=tuple(notes))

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

        rounded = {}
        with self._results_of(
            [self._rounding_job(layer, formats) for (layer, _), formats in stored.items()]
        ) as results:
            for index, (layer, format) in enumerate(stored):
                progress(index / len(stored), f"Rounding {layer.name}")
                rounded[layer, format] = next(results)
        return rounded

    def _running(self, precision: Precision) -> Executable:
        """The model in these formats, as a search measures it."""
        return self.reference.under(precision)

    def measure(self, precision: Precision) -> Outcome:
        """The figures on the held-out inputs."""
        give_back_memory()
        return measure(self.reference, self._running(precision), self.model.task, self.data.held_out)

    def time_of(self, precision: Precision) -> float | None:
        """The model's time in these formats, as a share of its time in fp32. None if its kernels cannot be run."""
        return None

    def format_name(self, formats: LayerFormats) -> str:
        """What a result calls the format of a quantised layer."""
        assert formats.weights
        return formats.weights.format

    def wide_nodes(self, precision: Precision) -> tuple[str, ...]:
        """Of a graph, the nodes that could be quantised and are not."""
        return ()


def _on_the_model(job: Job[Result], sides: Sides) -> Result:
    return job(sides.model)
