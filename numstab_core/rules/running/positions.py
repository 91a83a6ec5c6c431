"""Does a model that counts its positions in 16 bits still work on a longer input?"""

from dataclasses import dataclass

from numstab_core.numerics.formats import Format
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Severity, Verdict
from numstab_core.rules.rule import FindingText, Location, RuleTable


@dataclass(frozen=True)
class CountedPositions:
    """An op that counts up to the input's length, and what became of the output on a longer input."""

    site: Site
    format: Format
    name: str  # that the verdict is filed under
    size: int  # of that input
    unit: str
    verdict: Verdict

    @property
    def location(self) -> Location:
        return Location(module=self.site.module, op=self.site.op, format=self.name)


POSITIONS: RuleTable[CountedPositions] = RuleTable()


@POSITIONS.rule("growth", Severity.RISKY, when=lambda _: True, basis="A model is shipped for all the sizes it accepts.")
def positions_run_together(case: CountedPositions) -> FindingText:
    return FindingText(
        f"{case.site} counts positions in {case.format.name}, which tells them apart only up to "
        f"{2**case.format.precision:,}. On an input that was repeated to {case.size:,} {case.unit}, the output is "
        f"{case.verdict}.",
        "Keep the positions in fp32, with all that is computed from them until it is small. Given an input that "
        "long, `numstab plan` finds what to keep.",
    )
