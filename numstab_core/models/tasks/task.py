"""What numstab must know of a kind of model: which of its outputs matter, and how they are scored."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.memory import positions_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, pooled, worst_error
from numstab_core.engine.executable import Outputs
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.tasks.picking import Picked, classes_last, could_be_logits, field, pick
from numstab_core.models.tasks.scoring import LogitsSpec, OutputScorer, OwnMetric
from numstab_core.results.outcome import WORST_ERROR, Metric, Outcome
from numstab_core.results.run import Skipped

Metrics = dict[str, Metric]
OWN_METRIC = "metric"


class Task:
    """The task of any module. Every `LoadedModel` has one, or one of a subclass that adds the measures of its kind.

    A trace, a plan, a mix and the stability suite all see a model's output through it.
    """

    style = TextStyle()  # if the model takes text
    metric: OwnMetric | None = None
    unread: tuple[Skipped, ...] = ()  # steps after the model that belong to it, and are not run
    generated_batches: int | None = 0  # for how many the model writes text, on both sides; None is all
    has_float_indices = False  # whether large whole floats among its outputs are indices, as a graph's often are

    def __init__(self, processors: Processors | None = None) -> None:
        self.processors = processors or Processors()

    @classmethod
    def serves(cls, model: Any) -> bool:
        """Whether it is the task of this Hugging Face model, which may have no weights yet."""
        return True

    def completed(self, model: Any, batch: dict[str, Any], with_loss: bool) -> dict[str, Any]:
        """The keyword arguments, with what only the model itself can add to them."""
        return batch

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> Picked:
        """The tensors that count as output."""
        return pick(outputs, batches)

    def logits_spec(self, picked: Picked) -> LogitsSpec:
        if named := [value for name, value in picked if name == "logits" and _has_classes(value)]:
            return LogitsSpec(
                frozenset(["logits"]), guessed=named[0].dim() > 3
            )  # which axis has the classes is a guess
        names = frozenset(name for name, value in picked if not self.metric and could_be_logits(str(name), value))
        return LogitsSpec(names, guessed=bool(names))

    def observe(self, output: Any, batch: Batch) -> Any:
        """The little that `metrics` needs of one side's output for a batch. It gets both in `BatchMetrics.seen`."""

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        """The task's own measures, over batches that were all scored. rules/task_measures.py judges them."""
        return {}

    def choice_text(self, choice: int) -> str:
        """What one of the logits stands for."""
        return str(self.processors.tokenizer.decode([choice]))

    def generate(self, model: Any, batch: Batch) -> list[int]:
        """The tokens that the model writes for the batch's first example. Only if there are `generated_batches`."""
        raise NotImplementedError

    def generation_metrics(self, reference: list[list[int]], candidate: list[list[int]]) -> Metrics:
        return {}

    def size_of(self, batch: Batch) -> int:
        """About how many tokens, patches or frames a batch has."""
        return positions_in(batch)

    def for_any_model(self) -> "Task":
        """A task that assumes nothing of the outputs, for a model that may name or shape them in its own way."""
        return Task(self.processors)

    def scorer(self, outputs: Outputs, batches: Sequence[Batch]) -> OutputScorer:
        """From the reference's outputs."""
        return OutputScorer(outputs, batches, self)

    def outcome(self, batch_metrics: Sequence[BatchMetrics]) -> Outcome:
        if not (outcome := pooled(batch_metrics)).scored:
            return outcome
        metrics = outcome.metrics | self.metrics(batch_metrics)
        if (worst := worst_error(batch_metrics)) is not None:
            metrics[WORST_ERROR] = Metric(worst)
        if own := [batch.own_metric for batch in batch_metrics if batch.own_metric]:
            ideal, found = (mean_of([side]) for side in zip(*own, strict=True))
            metrics[OWN_METRIC] = replace(found, ideal=ideal.value)
        return replace(outcome, metrics=metrics)

    def objective(self, outputs: Outputs, batches: Sequence[Batch]) -> Tensor:
        """What a backward pass starts from: the model's own loss, or else a fixed random direction of unit length."""
        losses = [field(output, "loss") for output in outputs]
        if all(loss is not None for loss in losses):
            return torch.stack([loss.float().mean() for loss in losses if loss is not None]).mean()
        values, generator = [value for _, value in self.pick(outputs, batches)], torch.Generator().manual_seed(0)
        if (size := sum(value.numel() for value in values)) == 1:
            return values[0].sum()
        directions = (torch.randn(v.shape, generator=generator).to(v.device) / math.sqrt(size) for v in values)
        return torch.stack([(v * direction).sum() for v, direction in zip(values, directions, strict=True)]).sum()


class LogitsTask(Task):
    """The caller says that the first output is logits."""

    def logits_spec(self, picked: Picked) -> LogitsSpec:
        return LogitsSpec(frozenset(name for name, value in picked[:1] if _has_classes(value)))


class ValuesTask(Task):
    """No output is logits, whatever it is called."""

    def logits_spec(self, picked: Picked) -> LogitsSpec:
        return LogitsSpec()


def _has_classes(value: Tensor) -> bool:
    return value.dim() > 0 and classes_last(value).shape[-1] > 1


def class_ends_with(model: Any, *endings: str) -> bool:
    """Only transformers' own classes are known to return what their names say."""
    return type(model).__module__.startswith("transformers.") and type(model).__name__.endswith(endings)


def sides(batch_metrics: Sequence[BatchMetrics]) -> tuple[list[Any], list[Any]]:
    """What was observed of the reference in each batch, and of the candidate."""
    seen = [batch.seen for batch in batch_metrics if batch.seen and batch.seen[0] is not None]
    return [reference for reference, _ in seen], [candidate for _, candidate in seen]
