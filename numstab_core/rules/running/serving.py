"""Does a quantised model still hold once a server computes all the rest of it in 16 bits?"""

from dataclasses import dataclass

from numstab_core.results.vocabulary import Severity, Verdict
from numstab_core.rules.rule import FindingText, Location, RuleTable


@dataclass(frozen=True)
class ServedModel:
    """Quantised layers that do worse with the rest of the model in 16 bits than in fp32."""

    name: str  # that its verdict is filed under
    format: str  # that a server takes
    verdict: Verdict
    other: tuple[str, Verdict] | None  # the other 16-bit format with its verdict, if the weights load in that too

    @property
    def location(self) -> Location:
        return Location(format=self.name)


AS_SERVED: RuleTable[ServedModel] = RuleTable()


@AS_SERVED.rule(
    "as_served",
    lambda case: Severity.of(case.verdict),
    when=lambda _: True,
    basis="A server's quantised kernels give 16-bit results, in the type that the model is stored in, or else in fp16.",
)
def fails_as_served(case: ServedModel) -> FindingText:
    return FindingText(
        f"A server computes all that is not quantised in {case.format}, and there the model is {case.verdict}.",
        _advice(case),
    )


def _advice(case: ServedModel) -> str:
    if case.other is None:
        return f"fp4 weights load only in {case.format}. Try a format that can be served in fp16, such as int4."
    format, verdict = case.other
    if verdict.rank < case.verdict.rank:
        return (
            f"In {format} it is {verdict}, so store the model in that before you quantise it: "
            f"`numstab convert MODEL FOLDER --format {format}`."
        )
    return f"In {format} it is {verdict}. `numstab plan` finds what must stay in fp32."
