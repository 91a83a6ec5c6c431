"""The six checks of a model that was run. Each passes only on what was measured, and is open where nothing was."""

import math
from collections.abc import Sequence

from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import Format
from numstab_core.results.checks import Check, CheckName, CheckStatus, check_from
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Status
from numstab_core.results.wording import sqnr_text
from numstab_core.rules import outputs, slices
from numstab_core.rules.coverage import unknown_findings
from numstab_core.rules.outputs import OUTPUT, OutputCase
from numstab_core.rules.running.reach import REACH, Reach, parts_text
from numstab_core.rules.task_measures import judged_measures

_PASSED, _OPEN, _FAILED = CheckStatus.PASSED, CheckStatus.OPEN, CheckStatus.FAILED
_OF_THE_TASK = (outputs.worse_at_its_task.kind, outputs.unsure_at_its_task.kind)


def read_check(unread: Sequence[Skipped]) -> Check:
    """Whether every file, tensor and setting that decides the output was understood."""
    unknown = unknown_findings(unread)
    if unknown:
        return check_from(CheckName.READ, _OPEN, unknown)
    return Check(CheckName.READ, _PASSED, "All of the model, and all that decides its output, was understood.")


def reference_check(
    output: OutputCase, reference: Format, damage: Sequence[Finding], doubts: Sequence[Finding]
) -> Check:
    """Whether the reference is finite and undamaged. `damage` is what an earlier cast is known to have done to it."""
    if output.outcome.status is Status.REFERENCE_NOT_FINITE:
        return check_from(CheckName.REFERENCE, _FAILED, [OUTPUT.choose(output)])
    if damage:
        return check_from(CheckName.REFERENCE, _FAILED, damage)
    if doubts:
        return check_from(CheckName.REFERENCE, _OPEN, doubts)
    return Check(CheckName.REFERENCE, _PASSED, f"It ran in {reference.name}, and its output is finite.")


def ran_check(raised: str | None, reach: Reach, unmeasured: Sequence[Skipped], inputs: str) -> Check:
    """Whether the inputs reached every substantial part. `inputs` is a sentence, and `raised` an error's text."""
    if raised:
        return Check(CheckName.RAN, _FAILED, f"The candidate raises {raised.rstrip('.')}. {inputs}")
    unknown = [*REACH.findings(reach), *unknown_findings(unmeasured)]
    if unknown:
        return Check(CheckName.RAN, _OPEN, f"{check_from(CheckName.RAN, _OPEN, unknown).text} {inputs}")
    but = f" but {parts_text(reach.parts)}" if reach.parts else ""
    return Check(CheckName.RAN, _PASSED, f"The inputs reached all of the model{but}. {inputs}")


def range_check(findings: Sequence[Finding], peak: float, format: Format) -> Check:
    """Whether every value stays in range, by a trace with these serious findings and this `peak`."""
    if findings:
        return check_from(CheckName.RANGE, _FAILED, findings)
    text = "Nothing overflows to any effect, comes close to it, or is on course to."
    if 0 < peak <= format.largest:
        text += f" The peak is {peak:,.5g}, which leaves {math.log2(format.largest / peak):.1f} bits of headroom."
    return Check(CheckName.RANGE, _PASSED, text)


RANGE_OF_FP32 = Check(CheckName.RANGE, _PASSED, "It computes in fp32, and no op overflows there.")


def range_not_traced(reason: str) -> Check:
    """The check of range where there is no trace. `reason` is a clause."""
    return Check(CheckName.RANGE, _OPEN, f"It was not measured: {reason}.")


def output_check(output: OutputCase) -> Check:
    """Whether the means are within their limits with confidence, and no slice is past its own."""
    outcome = output.outcome
    if outcome.status is Status.REFERENCE_NOT_FINITE:
        return Check(CheckName.OUTPUT, _OPEN, "There is nothing to compare it with until the reference is mended.")
    if not outcome.scored:
        return Check(CheckName.OUTPUT, _FAILED, f"The candidate gives {outcome.status.summary}.")
    means = []
    if outcome.kl is not None:
        means.append(f"a KL of {outcome.kl:.2g} (the limit is {output.thresholds.risky_kl:g})")
    if outcome.noise is not None:
        limit = f" (the limit is {output.thresholds.risky_sqnr_db:g} dB)" if math.isfinite(outcome.sqnr_db) else ""
        means.append(sqnr_text(outcome.sqnr_db) + limit)
    text = f"Over {outcome.extent}, it has {' and '.join(means)}."
    if output.worst_slice and output.worst_slice.error:
        text += f" At worst, the {slices.slice_text(output.worst_slice)}."
    findings = [finding for finding in OUTPUT.findings(output) if finding.kind not in _OF_THE_TASK]
    if not findings:
        return Check(CheckName.OUTPUT, _PASSED, text)
    if all(finding.kind == outputs.unsure_mean.kind for finding in findings):
        return check_from(CheckName.OUTPUT, _OPEN, findings)
    return Check(CheckName.OUTPUT, _FAILED, text)


def task_check(output: OutputCase, failures: Sequence[Finding]) -> Check:
    """Whether labels, ranks, words or boxes stay as they were. `failures` are those of generating text."""
    if not output.outcome.scored:
        return Check(CheckName.TASK, _OPEN, "It cannot be measured until there is an output to compare.")
    findings = [finding for finding in OUTPUT.findings(output) if finding.kind in _OF_THE_TASK]
    if failures or any(finding.kind == outputs.worse_at_its_task.kind for finding in findings):
        return check_from(CheckName.TASK, _FAILED, [*failures, *findings])
    if findings:
        return check_from(CheckName.TASK, _OPEN, findings)
    sentences = judged_measures(output.outcome.metrics, output.thresholds)
    return Check(CheckName.TASK, _PASSED, " ".join(sentences) or "It has no measure beyond those of the output.")


def inputs_text(batches: int, largest: str) -> str:
    """A sentence on what a model ran on. `largest` is a size, in words that follow "has"."""
    if batches == 1:
        return f"It ran on one input, which has {largest}."
    return f"It ran on {counted(batches, 'input')}, of which the largest has {largest}."
