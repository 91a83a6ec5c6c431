"""Did the inputs reach all of the model? What never ran says nothing of how it runs in fewer bits."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from numstab_core.base.phrases import first_of
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable

_SUBSTANTIAL_SHARE = 0.05  # of the model's weights
_SUBSTANTIAL_MATRICES = 3  # a part with this many is a network of its own, however large the rest is
_MOST_IDLE_EXPERTS = 0.25  # a router sends a few thousand tokens to all but a few


class IdlePart(NamedTuple):
    """A module or a weight that no input has reached."""

    name: str
    share: float  # of the model's weights
    matrices: int
    is_expert: bool
    is_spare: bool  # it is of a kind that models often carry and never use, as a pooler is


@dataclass(frozen=True)
class Reach:
    """All of a model that stayed idle, the largest part first."""

    parts: Collection[IdlePart]

    @property
    def substantial(self) -> list[IdlePart]:
        """The parts that keep the verdict from being safe."""
        experts = [part for part in self.parts if part.is_expert]
        others = [part for part in self.parts if not part.is_expert and not part.is_spare]
        if sum(part.share for part in others) < _SUBSTANTIAL_SHARE:
            others = [part for part in others if part.matrices >= _SUBSTANTIAL_MATRICES]
        return others + (experts if sum(part.share for part in experts) > _MOST_IDLE_EXPERTS else [])

    @property
    def location(self) -> Location:
        return Location(module=self.substantial[0].name)


def parts_text(parts: Collection[IdlePart]) -> str:
    """Names the parts, with their share of the weights."""
    share = sum(part.share for part in parts)
    share_text = f"{share:.0%}" if share >= 0.01 else "under 1%"
    return f"{first_of([part.name for part in parts])}, with {share_text} of the weights"


REACH: RuleTable[Reach] = RuleTable()


@REACH.rule("unreached", Severity.RISKY, when=lambda reach: reach.substantial, basis="Unknown is never fine.")
def unreached(reach: Reach) -> FindingText:
    return FindingText(
        f"No input reached {parts_text(reach.substantial)}.",
        "Give inputs that do, or take out of the model what you will not ship.",
    )
