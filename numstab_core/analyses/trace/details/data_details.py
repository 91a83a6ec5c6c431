"""What a trace says of its data: how sure its figures are, which inputs were worst, and which tokens moved."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from numstab_core.engine.batch_metrics import BatchMetrics, LogitChoices, pool_batches, worst_choices
from numstab_core.engine.evaluate import Generation
from numstab_core.engine.executable import Raised
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.tasks.task import Task
from numstab_core.results.details import BlamedBatch, DataDetails, GeneratedTexts, KlByPosition, MovedToken
from numstab_core.results.vocabulary import Status, Verdict
from numstab_core.rules.outputs import too_little_data

_MOST_GROUPS = 128  # of positions, for the chart
_MOST_MOVED = 10
_CONTEXT_TOKENS = 12


def data_details(model: LoadedModel, judgement: Judgement, traced_batches: Sequence[int]) -> DataDetails:
    """What the verdict rests on. `traced_batches` are the indices of those whose ops were traced."""
    outcome = judgement.output.outcome
    batch_metrics = judgement.evaluation.batch_metrics
    metric_errors = {name: metric.error for name, metric in outcome.metrics.items() if metric.error is not None}
    token_choices = {
        index: choices
        for index, choices in enumerate(worst_choices(batch_metrics))
        if choices and choices.positions is not None
    }
    can_name_tokens = bool(token_choices and model.task.processors.tokenizer)
    return DataDetails(
        batches=len(batch_metrics),
        failed=sum(metrics.status is not Status.SCORED for metrics in batch_metrics),
        errors=outcome.errors | metric_errors,
        thin=[] if judgement.verdict is Verdict.UNSAFE else too_little_data(judgement.output),
        blamed=_blamed_batches(model, batch_metrics, traced_batches),
        by_position=_by_position(list(token_choices.values())) if token_choices else None,
        moved=_most_moved_tokens(model, token_choices) if can_name_tokens else [],
        made_up=model.has_made_up_inputs,
    )


def generated_text(generation: Generation | None, task: Task) -> GeneratedTexts | None:
    """The first pair of generated texts that differ, or else the first pair."""
    if generation is None or isinstance(generation.reference, Raised) or task.picture_outputs:
        return None
    if isinstance(generation.candidate, Raised):
        return GeneratedTexts(task.text_of(generation.reference[0]), f"({generation.candidate.text})")
    pairs = list(zip(generation.reference, generation.candidate, strict=True))
    expected, generated = next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])
    return GeneratedTexts(task.text_of(expected), task.text_of(generated))


def _blamed_batches(
    model: LoadedModel, batch_metrics: Sequence[BatchMetrics], indices: Sequence[int]
) -> list[BlamedBatch]:
    """The figures of these batches, the most harmed first."""
    outcomes = {index: pool_batches([batch_metrics[index]]) for index in indices}
    return [
        BlamedBatch(index + 1, model.label_of(index), outcome.sqnr_db, outcome.kl, outcome.status)
        for index, outcome in sorted(outcomes.items(), key=lambda item: -item[1].harm)
    ]


def _by_position(batches: list[LogitChoices]) -> KlByPosition:
    """The KL of the tokens at each position in their texts. In long texts, neighbouring positions are grouped."""
    kl = np.concatenate([choices.kl for choices in batches]).clip(0)
    positions = np.concatenate([choices.positions for choices in batches]) + 1
    group_width = math.ceil(positions.max() / _MOST_GROUPS)
    groups = pd.DataFrame({"kl": kl, "position": positions}).groupby((positions - 1) // group_width)
    return KlByPosition(
        first=groups["position"].min().tolist(),
        last=groups["position"].max().tolist(),
        tokens=groups["position"].size().tolist(),
        mean=groups["kl"].mean().tolist(),
        highest=groups["kl"].max().tolist(),
    )


def _most_moved_tokens(model: LoadedModel, choices_by_batch: dict[int, LogitChoices]) -> list[MovedToken]:
    """The predictions with the highest KL, each with the text that leads up to it."""
    task = model.task
    candidates = [
        (index, row)
        for index, choices in choices_by_batch.items()
        for row in np.argsort(-choices.kl)[:_MOST_MOVED].tolist()
    ]
    candidates.sort(key=lambda candidate: -choices_by_batch[candidate[0]].kl[candidate[1]])
    by_context: dict[str, MovedToken] = {}  # a chat template's opening is the same in every prompt, and is listed once
    for index, row in candidates:
        choices = choices_by_batch[index]
        tokens = task.tokens_of(model.batches[index])
        if choices.positions is None or len(tokens) != len(choices.kl) or not choices.kl[row] > 0:
            continue
        position = int(choices.positions[row])
        are_labels = "labels" in model.batches[index].kwargs and task.style.answers  # those are one token ahead
        end = row if are_labels else row + 1
        context = task.processors.tokenizer.decode(tokens[max(row - position, end - _CONTEXT_TOKENS) : end])
        moved = MovedToken(
            batch=index + 1,
            position=position + 1,
            kl=float(choices.kl[row]),
            context=context,
            reference=task.choice_text(int(choices.reference[row])),
            candidate=task.choice_text(int(choices.candidate[row])),
        )
        by_context.setdefault(context, moved)
        if len(by_context) == _MOST_MOVED:
            break
    return list(by_context.values())
