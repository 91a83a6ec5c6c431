"""Reads a candidate's outputs as its own files say: with its pooling, and by the names of its labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numstab_core.analyses.diff.own_files.comparison import FileComparison
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.engine.executable import Executable, Execution, Generate, Generating, Raised, Tokens, Traceable
from numstab_core.engine.precision import Precision
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.tasks.embeddings import EmbeddingTask
from numstab_core.models.tasks.outputs.picking import classes_last, output_field
from numstab_core.rules.ports import OtherPart

ReadOutput = Callable[[Any, Batch], Any]  # takes the candidate's output, and the batch that it ran


@dataclass(frozen=True)
class ReadingOutputs:
    """An Executable whose outputs go through `read` before they are scored."""

    executable: Executable
    read: ReadOutput
    own_batch: Callable[[Batch], Batch]  # what the executable runs when it is given a batch of the reference

    @property
    def precision(self) -> Precision:
        return self.executable.precision

    @property
    def traceable(self) -> Traceable | None:
        return self.executable.traceable

    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        for batch, execution in zip(batches, self.executable.run(batches), strict=True):
            yield replace(execution, outputs=[self.read(output, self.own_batch(batch)) for output in execution.outputs])

    def generate(self, batches: Sequence[Batch], generate: Generate) -> list[Tokens] | Raised | None:
        return self.executable.generate(batches, generate) if isinstance(self.executable, Generating) else None


def own_pooling(reference: LoadedModel, own: Processors, comparison: FileComparison) -> ReadOutput | None:
    """What makes embeddings of the candidate's output, if the reference is scored by its pooled ones."""
    expected, given = EmbeddingTask(reference.task.processors), EmbeddingTask(own)
    is_run = isinstance(reference.task, EmbeddingTask) and bool(expected.pooling)
    comparison.unread += given.steps_not_run("candidate")
    if not given.pooling:
        if expected.pooling:
            comparison.borrowed.append("pooling")
        given = expected
    elif not expected.pooling:
        comparison.unused.append("pooling")
    elif given.pooling != expected.pooling:
        how = f"it is {given.pooling}, and the reference's is {expected.pooling}"
        comparison.differences.append(OtherPart("pooling", how, was_run=is_run))
    return given.embeddings if is_run else None


def own_label_order(reference: LoadedModel, own: Processors, comparison: FileComparison) -> ReadOutput | None:
    """What puts the candidate's logits in the order of the reference's labels, if it has them in another."""
    expected, given = _labels(reference.task.processors), _labels(own)
    if expected and not given:
        comparison.borrowed.append("names of labels")
    if not expected or not given or expected == given:
        return None
    index = next((index for index, pair in enumerate(zip(expected, given, strict=False)) if pair[0] != pair[1]), None)
    if index is None:
        how = f"it has {len(given):,} labels, and the reference {len(expected):,}"
    else:
        how = f"its label {index:,} is {given[index]!r:.60}, and the reference's is {expected[index]!r:.60}"
    is_reordered = sorted(given) == sorted(expected) and len(set(given)) == len(given)
    comparison.differences.append(OtherPart("id2label", how, was_run=is_reordered))
    if not is_reordered:
        return None
    positions = {label: position for position, label in enumerate(given)}
    order = [positions[label] for label in expected]

    def reordered(output: Any, batch: Batch) -> Any:
        logits = output_field(output, "logits")
        if logits is None or not isinstance(output, Mapping) or classes_last(logits).shape[-1] < len(order):
            raise NumstabError(f"{own.label} has its labels in another order, and no output called logits for them.")
        changed = logits.clone()
        classes_last(changed)[..., : len(order)] = classes_last(logits)[..., order]  # a detector has one class more
        return {**output, "logits": changed}

    return reordered


def _labels(processors: Processors) -> list[str]:
    """The names of a model's labels in their order, in lower case. There are none if they are only numbered."""
    names = getattr(processors.config, "id2label", None) or {}
    labels = [str(names[index]).casefold() for index in sorted(names)]
    return [] if labels == [f"label_{index}" for index in range(len(labels))] else labels
