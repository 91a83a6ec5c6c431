"""What a trace says of its data: how sure its figures are, which inputs were worst, and which tokens moved."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from numstab_core.engine.batch_metrics import BatchMetrics, Choices, pooled, worst_choices
from numstab_core.models.sources.subject import EvalSet
from numstab_core.models.tasks.picking import tokens_of
from numstab_core.results.details import BlamedBatch, ByPosition, DataDetails, MovedToken
from numstab_core.results.vocabulary import Status, Verdict
from numstab_core.rules.outputs import Output, too_little_data

_MOST_PLACES, _MOST_MOVED, _CONTEXT_TOKENS = 128, 10, 12


def data_details(
    subject: EvalSet, tallies: Sequence[BatchMetrics], blamed: Sequence[int], output: Output, verdict: Verdict
) -> DataDetails:
    outcome = output.outcome
    errors = outcome.errors | {name: m.error for name, m in outcome.metrics.items() if m.error is not None}
    worst = sorted(((index, pooled([tallies[index]])) for index in blamed), key=lambda each: -each[1].harm)
    by_batch = {index: own for index, own in enumerate(worst_choices(tallies)) if own and own.positions is not None}
    return DataDetails(
        len(tallies),
        sum(tally.status is not Status.SCORED for tally in tallies),
        errors,
        [] if verdict is Verdict.UNSAFE else too_little_data(output),
        [BlamedBatch(index + 1, subject.label_of(index), o.sqnr_db, o.kl, o.status) for index, o in worst],
        _by_position(list(by_batch.values())) if by_batch else None,
        _moved(subject, by_batch) if by_batch and subject.task.companions.tokenizer else [],
        subject.is_made_up,
    )


def _by_position(batches: list[Choices]) -> ByPosition:
    kl, places = np.concatenate([own.kl for own in batches]), np.concatenate([own.positions for own in batches]) + 1
    width = -(-int(places.max()) // _MOST_PLACES)
    groups = pd.DataFrame({"kl": kl.clip(0), "place": places}).groupby((places - 1) // width)
    first, last, tokens = (groups["place"].agg(how).tolist() for how in ("min", "max", "size"))
    return ByPosition(first, last, tokens, groups["kl"].mean().tolist(), groups["kl"].max().tolist())


def _moved(subject: EvalSet, by_batch: dict[int, Choices]) -> list[MovedToken]:
    task, found = subject.task, dict[str, MovedToken]()
    rows = [(index, row) for index, own in by_batch.items() for row in np.argsort(-own.kl)[:_MOST_MOVED].tolist()]
    for index, row in sorted(rows, key=lambda each: -by_batch[each[0]].kl[each[1]]):
        own, tokens = by_batch[index], tokens_of(subject.batches[index])
        if own.positions is None or len(tokens) != len(own.kl) or not own.kl[row] > 0:
            continue
        place = int(own.positions[row])
        end = row + ("labels" not in subject.batches[index].kwargs or not task.style.answers)  # labels are one ahead
        context = task.companions.tokenizer.decode(tokens[max(row - place, end - _CONTEXT_TOKENS) : end])
        choices = (task.choice_text(int(side[row])) for side in (own.reference, own.candidate))
        # A chat template's opening is the same in every prompt, and is listed once.
        found.setdefault(context, MovedToken(index + 1, place + 1, float(own.kl[row]), context, *choices))
        if len(found) == _MOST_MOVED:
            break
    return list(found.values())
