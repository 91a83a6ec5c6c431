"""Several candidates for one model, side by side: which is closest, and which are not worth their size."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

from numstab_core.base.phrases import counted, listed, size_text
from numstab_core.results.details import CompareDetails, Floor, OutputScore
from numstab_core.results.outputs.output_error import error_of, error_text
from numstab_core.results.run import Run
from numstab_core.results.showing import lines
from numstab_core.results.showing.export import strict_json, to_json
from numstab_core.results.verdicts import worst_first, worst_verdict
from numstab_core.results.vocabulary import Verdict
from numstab_core.results.wording import decibels_text

_OF_ROUNDING = ("quantisation", "output")  # kinds of finding that say no more than the figures do


@dataclass(frozen=True)
class RankedCandidate:
    """One row of a Ranking."""

    name: str
    bytes: int | None
    output: OutputScore
    verdict: str
    fault: str  # the worst finding that is not about rounding, such as a wrong setting; or empty

    @property
    def error(self) -> float:
        """What it is ranked by: its KL or, without logits, the error's energy over the output's."""
        return error_of(self.output)

    def beats(self, other: "RankedCandidate") -> bool:
        """Whether it is closer to the reference than the other, in no more bytes and with no fault."""
        is_no_larger = self.bytes is not None and other.bytes is not None and self.bytes <= other.bytes
        return is_no_larger and self.error < other.error and not self.fault


@dataclass(frozen=True, repr=False)
class Ranking:
    """What `diff` gives for several candidates. `runs` has each one's own result, by its name."""

    runs: Mapping[str, Run]
    failures: Mapping[str, str] = field(default_factory=dict)  # why each of the others could not be run

    @property
    def candidates(self) -> list[RankedCandidate]:
        """The closest to the reference first."""
        return sorted((_ranked(name, run) for name, run in self.runs.items()), key=lambda candidate: candidate.error)

    @property
    def floor(self) -> Floor | None:
        return CompareDetails.of(next(iter(self.runs.values()))).floor

    @property
    def verdict(self) -> str:
        """That of the worst candidate. One that cannot be run is unsafe."""
        return Verdict.UNSAFE.value if self.failures else worst_verdict(run.verdict for run in self.runs.values()).value

    @property
    def table(self) -> pd.DataFrame:
        """A row for each candidate, the closest first."""
        candidates = self.candidates
        return pd.DataFrame(
            {
                "name": candidate.name,
                "bytes": candidate.bytes,
                "kl": candidate.output.kl,
                "top1": candidate.output.top1,
                "sqnr_db": candidate.output.sqnr_db,
                "verdict": candidate.verdict,
                "beaten_by": next((other.name for other in candidates if other.beats(candidate)), ""),
                "fault": candidate.fault,
            }
            for candidate in candidates
        )

    @property
    def headline(self) -> str:
        """Which to take, and which to avoid."""
        candidates = self.candidates
        safe = [candidate for candidate in candidates if candidate.verdict == Verdict.SAFE]
        sound = [candidate for candidate in candidates if not candidate.fault] or candidates
        if safe:
            best = min(safe, key=lambda candidate: candidate.bytes or math.inf)
            opening = "The smallest safe candidate is"
        else:
            best = sound[0]
            opening = f"No candidate is safe. The closest{'' if sound == candidates else ' without a fault'} is"
        size = f" in {size_text(best.bytes)}" if best.bytes else ""
        sentence = f"{opening} {best.name}, with {error_text(best.output)}{size}."
        faulty = [candidate.name for candidate in candidates if candidate.fault]
        if faulty:
            sentence += f" More than rounding is wrong with {listed(faulty)}."
        if self.failures:
            sentence += f" {counted(len(self.failures), 'candidate')} could not be run."
        return sentence

    @property
    def floor_sentence(self) -> str:
        floor = self.floor
        return f"The reference itself has {error_text(floor.output)} when it runs in {floor.format}." if floor else ""

    def text(self, verbose: bool = False) -> str:
        """The ranking as the command prints it. `verbose` adds each candidate's own result."""
        candidates = self.candidates
        has_kl = any(candidate.output.kl is not None for candidate in candidates)
        rows = [("candidate", "verdict", "beaten by", "size", *(("KL", "same first choice") if has_kl else ("SQNR",)))]
        for candidate, beaten_by in zip(candidates, self.table["beaten_by"], strict=True):
            size = size_text(candidate.bytes) if candidate.bytes else ""
            rows.append((candidate.name, candidate.verdict, beaten_by, size, *_cells(candidate.output, has_kl)))
        text = [self.headline, *lines.table_lines(rows, text_columns=3), self.floor_sentence]
        text += [f"{candidate.name}: {candidate.fault}" for candidate in candidates if candidate.fault]
        text += [f"{name} could not be run. {reason}" for name, reason in self.failures.items()]
        in_full = (self.runs[candidate.name].text(verbose) for candidate in candidates if verbose)
        return "\n\n".join([lines.as_text(filter(None, text)), *in_full])

    def to_json(self) -> str:
        rows = self.table.to_dict("records")
        candidates = [row | {"result": json.loads(to_json(self.runs[row["name"]]))} for row in rows]
        return strict_json({"verdict": self.verdict, "candidates": candidates, "failures": dict(self.failures)})

    def __repr__(self) -> str:
        return self.text()


def _ranked(name: str, run: Run) -> RankedCandidate:
    details = CompareDetails.of(run)
    assert details.output
    faults = worst_first(finding for finding in run.findings if finding.is_serious and finding.kind not in _OF_ROUNDING)
    causes = sorted(faults, key=lambda finding: finding.kind not in ("processing", "setting"))  # before their effects
    return RankedCandidate(
        name, details.candidate_bytes, details.output, run.verdict, causes[0].message if causes else ""
    )


def _cells(output: OutputScore, has_kl: bool) -> tuple[str, ...]:
    if not has_kl:
        return (decibels_text(output.sqnr_db),)
    return ("", "") if output.kl is None or output.top1 is None else (f"{output.kl:.3g}", f"{output.top1:.1%}")
