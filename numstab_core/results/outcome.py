"""How a candidate's output compares with the reference's."""

import math
from dataclasses import dataclass

from numstab_core.results.vocabulary import Status


@dataclass(frozen=True)
class Outcome:
    """What a task's scorer says of one run. Unless it is scored, its figures are NaN."""

    status: Status
    sqnr_db: float  # of the worst output beside the logits, or of the logits if there is no other
    kl: float | None = None  # None without logits, as is `top1`
    top1: float | None = None
    noise: float | None = None  # the error's energy over the signal's, summed over the outputs that are not logits
    shapes: tuple[str, str] | None = None  # the candidate's and the reference's, where they differ

    @property
    def scored(self) -> bool:
        return self.status is Status.SCORED

    @property
    def harm(self) -> float:
        """One figure in which independent errors add up."""
        return (self.kl or 0.0) + (self.noise or 0.0) if self.scored else math.inf
