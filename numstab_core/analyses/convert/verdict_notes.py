"""What `convert` says of a model that it has written by a fix, and then run."""

from numstab_core.base.phrases import counted
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.results.details import OutputScore
from numstab_core.results.showing.figures import score_text
from numstab_core.rules.outputs import shortfalls

_MOST_OBJECTIONS = 3


def verdict_notes(judgement: Judgement, subject: str, condition: str) -> list[str]:
    """The verdict on `subject` when it runs under `condition`, with its figures and what is held against it."""
    outcome = judgement.output.outcome
    figures = f"{score_text(OutputScore.of(outcome), {})}, on {counted(len(judgement.evaluation.batches), 'input')}"
    return [
        f"{subject} is {judgement.verdict} when {condition}: {figures}.",
        *shortfalls(judgement.output),
        *(finding.message for finding in judgement.objections[:_MOST_OBJECTIONS]),
    ]
