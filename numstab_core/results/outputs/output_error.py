"""An output's error as one number and in words, for a ranking and for a written model."""

import math

from numstab_core.results.details import OutputScore
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.results.vocabulary import Status
from numstab_core.results.wording import sqnr_text


def error_of(output: OutputScore | OutputFigures, by_kl: bool = True) -> float:
    """The KL or, without logits or `by_kl`, the error's energy over the output's. Infinite if nothing was scored."""
    if output.status != Status.SCORED:
        return math.inf
    return 10 ** (-output.sqnr_db / 10) if output.kl is None or not by_kl else output.kl


def error_text(output: OutputScore | OutputFigures, with_top1: bool = False) -> str:
    """That error as the object of "it has". `with_top1` adds the other figures of logits."""
    if output.status != Status.SCORED:
        return Status(output.status).summary
    if output.kl is None:
        return sqnr_text(output.sqnr_db)
    if with_top1 and output.top1 is not None:
        first_choice = f"the same first choice {output.top1:.1%} of the time"
        return f"a KL of {output.kl:.3g}, {sqnr_text(output.sqnr_db)}, and {first_choice}"
    return f"a KL of {output.kl:.3g}"
