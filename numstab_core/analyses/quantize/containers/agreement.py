"""Holds a written model to what numstab measured before writing it."""

import math
from collections.abc import Sequence

from numstab_core.analyses.quantize.scores import harm_of
from numstab_core.base.errors import NumstabError
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.outputs.output_error import error_text
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Verdict
from numstab_core.rules.outputs import OUTPUT, OutputCase, main_figures

_AGREES = 1.5  # the written model's harm is within this factor. Rounding in 16 bits alone moves it by a tenth.


def check_agrees(written: Outcome, emulated: Outcome, runtime: str, own_harm: float) -> None:
    """Raise NumstabError if the written model does worse in its runtime than the same formats do in numstab.

    `own_harm` is what that runtime's own rounding may add.
    """
    standard_error = math.hypot(written.errors.get("kl", 0), emulated.errors.get("kl", 0))
    if not harm_of(written) <= _AGREES * harm_of(emulated) + 3 * standard_error + own_harm:
        loaded, expected = (error_text(main_figures(outcome, Thresholds())) for outcome in (written, emulated))
        raise NumstabError(
            f"Nothing was written, since {runtime} computes something else with this model: it has {loaded}, where "
            f"the same formats should have {expected}."
        )


def doubts_about_generating(written: Outcome, emulated: Outcome, thresholds: Thresholds) -> list[Skipped]:
    """An open question, if a GGUF file is safe in llama.cpp's run but not with its activations rounded.

    A build with BLAS leaves the activations of a long prompt unrounded, and rounds them as it generates.
    """
    is_safe = [OUTPUT.verdict(OutputCase(outcome, thresholds, "")) is Verdict.SAFE for outcome in (written, emulated)]
    if is_safe != [True, False]:
        return []
    figures = error_text(main_figures(emulated, thresholds), with_top1=True)
    reason = f"llama.cpp then always rounds activations too, which in torch gives {figures}"
    return [Skipped("Its error as it generates", reason, unread=1)]


def further_doubts(unchecked: Sequence[Skipped]) -> list[str]:
    """A sentence on each thing that was not checked but the first, which the open check names itself."""
    return [f"{entry.name} was not measured: {entry.reason}." for entry in unchecked[1:]]
