"""Runs what a trace's first finding would advise, so that the advice can say whether it works."""

from dataclasses import replace

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.module_names import inside
from numstab_core.engine.precision import expand_recipe, other_16_bit_format
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun
from numstab_core.numerics.formats import MODEL_FORMATS, Format
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Status, Verdict
from numstab_core.rules.outputs import OUTPUT, OutputCase, verdict_by_error_size
from numstab_core.rules.running.causes import CAUSES
from numstab_core.rules.running.remedies import TriedRemedies


def with_tried_advice(findings: list[Finding], baseline: Baseline, run: TracedRun, output: OutputCase) -> list[Finding]:
    """Try the usual remedies on the traced batches, and add what they did to the first serious finding about an op."""
    first = next((finding for finding in findings if finding.is_serious and finding.op), None)
    if first is None or output.outcome.status is Status.REFERENCE_NOT_FINITE or any(run.infinite_tensors.values()):
        return findings

    def is_safe(outcome: Outcome) -> bool:
        return verdict_by_error_size(replace(output, outcome=outcome)) is Verdict.SAFE

    def holds_with_its_task(outcome: Outcome) -> bool:
        return OUTPUT.verdict(replace(output, outcome=outcome)) is Verdict.SAFE

    precision = run.precision
    keeping_helps = None
    is_about_rounding = first.kind in {rule.kind for rule in CAUSES.rules} - {"constant"}
    if is_about_rounding and first.module and not is_safe(run.outcome):
        other_ops = [op for op in run.ops if op.inexact and not inside(op.site.module, first.module)]
        keeping_helps = is_safe(baseline.measure_rounded(precision, other_ops))
    safe_format = None
    if precision.format in MODEL_FORMATS and not precision.keeps_own_types:
        swapped = expand_recipe(precision.recipe, other_16_bit_format(precision.format))
        if _has_room(run, swapped.narrow, output) and holds_with_its_task(baseline.measure(swapped)):
            safe_format = swapped.format
    inputs_need_fp32 = False
    if precision.model.inputs in MODEL_FORMATS and any(map(is_real, tensors_in(baseline.batches))):
        inputs_need_fp32 = not is_safe(
            baseline.measure_on([_rounded(batch, precision.narrow) for batch in baseline.batches])
        )
    remedies = TriedRemedies(safe_format, keeping_helps, inputs_need_fp32)
    tried = replace(first, advice=f"{first.advice} {remedies.advice}".strip())
    return [tried if finding is first else finding for finding in findings]


def _rounded(batch: Batch, format: Format) -> Batch:
    """The batch with its floating-point values rounded to the format, in their own types."""
    return batch.mapped(lambda tensor: tensor.to(dtype_of(format)).to(tensor.dtype) if is_real(tensor) else tensor)


def _has_room(run: TracedRun, format: Format, output: OutputCase) -> bool:
    """Whether the run's values would fit another format, with the headroom that is asked for."""
    if format.largest > run.precision.narrow.largest:
        return True
    return headroom_bits(run.narrow_peak(), format) > output.thresholds.min_headroom_bits
