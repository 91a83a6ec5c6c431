"""What numstab must know of a kind of model: which of its outputs matter, and how they are scored."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.memory import positions_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, pool_batches, pool_slices
from numstab_core.engine.executable import Generated, Outputs
from numstab_core.engine.scorer import InputAxis
from numstab_core.models.inputs import input_sizes
from numstab_core.models.inputs.multimodal import picture_sizes
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.text_inputs import TextStyle, token_limit
from numstab_core.models.tasks.outputs.focus import Focus
from numstab_core.models.tasks.outputs.picking import (
    NamedTensors,
    classes_last,
    could_be_logits,
    output_field,
    pick,
    tokens_of,
)
from numstab_core.models.tasks.outputs.scoring import CustomMetric, LogitsSpec, OutputScorer
from numstab_core.results.outputs.outcome import WORST_ERROR, Metric, Outcome
from numstab_core.results.outputs.slices import OutputSlice, SliceMeasure
from numstab_core.results.skipped import Skipped

Metrics = dict[str, Metric]
OWN_METRIC = "metric"


class Task:
    """Says which of a model's outputs matter and how they are scored. This base class suits any module.

    Every `LoadedModel` has a task, and `evaluate` scores each candidate through it. A subclass adds the measures of
    one kind of model, such as perplexity or word error, and is listed in registry.py.
    """

    style = TextStyle()  # how its text is laid out, if the model takes text
    metric: CustomMetric | None = None  # the caller's own measure, if any
    unread: tuple[Skipped, ...] = ()  # steps after the model that belong to it, and are not run
    generated_batches: int | None = 0  # how many batches each side generates for; None is all
    focus: Focus | None = None  # a slice whose error counts as harm, beside the whole output's
    has_fixed_sizes = False  # whether the model declares that its inputs cannot be larger, as a graph may
    # For a model that declares which axes are free: keeps those of a batch's axes, each with its limit.
    free_axes: Callable[[Batch, list[InputAxis]], list[InputAxis]] | None = None
    has_float_indices = False  # whether large whole floats among its outputs are indices, as a graph's often are
    picture_outputs: frozenset[str] = frozenset()  # by name. They have values from -1 to 1, and are scored by PSNR.
    latent_outputs: frozenset[str] = frozenset()  # what an encoder makes of pictures, which only its slices judge

    def __init__(self, processors: Processors | None = None) -> None:
        self.processors = processors or Processors()

    @classmethod
    def serves(cls, model: Any) -> bool:
        """Whether it is the task of this Hugging Face model, which may have no weights yet."""
        return True

    def completed(self, model: Any, batch: dict[str, Any], with_loss: bool) -> dict[str, Any]:
        """Add to a batch's keyword arguments what needs the model itself, such as labels for its decoder."""
        return batch

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> NamedTensors:
        """The tensors that count as output."""
        return pick(outputs, batches)

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        """Decide which of the picked outputs are logits: the one that is named so, or else those that could be."""
        for name, value in picked:
            if name == "logits" and _has_classes(value):
                class_axis_is_unknown = value.dim() > 3
                return LogitsSpec(frozenset(["logits"]), guessed=class_axis_is_unknown, softmax=False)
        if self.metric:
            return LogitsSpec()
        others = {name for name, value in picked if not could_be_logits(str(name), value)}
        names = frozenset(name for name, _ in picked) - others
        return LogitsSpec(names, guessed=bool(names), softmax=False)

    def observe(self, output: Any, batch: Batch) -> Any:
        """Reduce one side's output for a batch to what `metrics` needs. That finds it in `BatchMetrics.seen`."""

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        """The task's own measures, over batches that were all scored. rules/task_measures.py judges them."""
        return {}

    def tokens_of(self, batch: Batch) -> list[int]:
        """The ids of the tokens for which the picked logits have a row."""
        return tokens_of(batch)

    def choice_text(self, choice: int) -> str:
        """The token or label that a logit's index stands for."""
        return str(self.processors.tokenizer.decode([choice]))

    def generate(self, model: Any, batch: Batch) -> Generated:
        """Generate tokens or a picture for the batch's first example. Called only if there are `generated_batches`."""
        raise NotImplementedError

    def generation_metrics(self, reference: list[Generated], candidate: list[Generated]) -> Metrics:
        """Compare what the two sides generated for each batch."""
        return {}

    def text_of(self, tokens: list[int]) -> str:
        """The text that generated tokens stand for. A model without a tokenizer has their numbers as its words."""
        if self.processors.tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self.processors.tokenizer.decode(tokens, skip_special_tokens=True))

    def size_of(self, batch: Batch) -> int:
        """About how many tokens, patches or frames a batch has."""
        return positions_in(batch)

    def part_of(self, batch: Batch) -> str:
        """The part of the model that a batch runs, where no batch runs them all, as in a pipeline. Else it is empty."""
        return "both towers" if picture_sizes.has_pictures_and_text(batch) else ""

    def origin_of(self, batch: Batch) -> Hashable:
        """What a batch was made from. Those that share it, as one picture's steps do, are held out together."""
        return id(batch)

    def largest_of(self, batches: Sequence[Batch]) -> Batch:
        return input_sizes.largest_of(batches)

    def size_text(self, batch: Batch) -> str:
        return input_sizes.size_text(batch)

    def axes_of(self, batch: Batch) -> list[InputAxis]:
        """The ways in which a batch may be able to grow."""
        if self.has_fixed_sizes:
            return []
        limit = token_limit(self.processors, self.style)
        if picture_sizes.has_pictures_and_text(batch):
            return picture_sizes.axes_of(batch, self.processors, limit)
        axes = input_sizes.axes_of(batch, limit)
        return self.free_axes(batch, axes) if self.free_axes else axes

    def focused_on(self, part: OutputSlice, batch: Batch) -> "Task":
        """The same task with this slice's error added to the harm, so that blame and searches look there."""
        focused = copy.copy(self)
        focused.focus = Focus(part, batch)
        return focused

    def for_any_model(self) -> "Task":
        """A task that assumes nothing of the outputs, for a model that may name or shape them in its own way."""
        return Task(self.processors)

    def scorer(self, outputs: Outputs, batches: Sequence[Batch]) -> OutputScorer:
        """Make the scorer that compares any candidate's outputs with these outputs of the reference."""
        return OutputScorer(outputs, batches, self)

    def outcome(self, batch_metrics: Sequence[BatchMetrics]) -> Outcome:
        """Pool the batches' figures, and add the worst slices, the task's measures and the caller's."""
        outcome = pool_batches(batch_metrics)
        if not outcome.scored:
            return outcome
        metrics = outcome.metrics | self.metrics(batch_metrics)
        slices = (*outcome.slices, *pool_slices(batch_metrics))
        noises = [part.error for part in slices if part.measure is SliceMeasure.NOISE]
        if noises:
            metrics[WORST_ERROR] = Metric(math.sqrt(max(noises)))
        callers_values = [batch.own_metric for batch in batch_metrics if batch.own_metric]
        if callers_values:
            ideal_values, candidate_values = zip(*callers_values, strict=True)
            metrics[OWN_METRIC] = replace(mean_of([candidate_values]), ideal=mean_of([ideal_values]).value)
        return replace(outcome, metrics=metrics, slices=slices)

    def objective(self, outputs: Outputs, batches: Sequence[Batch]) -> Tensor:
        """The scalar that a backward pass starts from.

        It is the model's own loss, or else the output's projection on a fixed random direction of unit length.
        """
        losses = [output_field(output, "loss") for output in outputs]
        if all(loss is not None for loss in losses):
            return torch.stack([loss.float().mean() for loss in losses if loss is not None]).mean()
        tensors = [tensor for _, tensor in self.pick(outputs, batches)]
        size = sum(tensor.numel() for tensor in tensors)
        if size == 1:
            return tensors[0].sum()
        generator = torch.Generator().manual_seed(0)
        projections = []
        for tensor in tensors:
            direction = torch.randn(tensor.shape, generator=generator).to(tensor.device) / math.sqrt(size)
            projections.append((tensor * direction).sum())
        return torch.stack(projections).sum()


class LogitsTask(Task):
    """The task of a model whose first output is logits, because the caller says so."""

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        return LogitsSpec(frozenset(name for name, value in picked[:1] if _has_classes(value)))


class ValuesTask(Task):
    """The task of a model none of whose outputs is logits, whatever they are called."""

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        return LogitsSpec()


def _has_classes(value: Tensor) -> bool:
    return value.dim() > 0 and classes_last(value).shape[-1] > 1


def class_ends_with(model: Any, *endings: str) -> bool:
    """Whether the model's class is one of transformers' own, with a name that ends in one of these.

    Only those classes are known to return what their names say.
    """
    return type(model).__module__.startswith("transformers.") and type(model).__name__.endswith(endings)


def observations_by_side(batch_metrics: Sequence[BatchMetrics]) -> tuple[list[Any], list[Any]]:
    """What `Task.observe` gave for each batch: a list for the reference, and one for the candidate."""
    seen = [batch.seen for batch in batch_metrics if batch.seen and batch.seen[0] is not None]
    return [reference for reference, _ in seen], [candidate for _, candidate in seen]
