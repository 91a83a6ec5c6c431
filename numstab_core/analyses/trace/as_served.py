"""Runs a named scheme as a server does, with all that it leaves unquantised in 16 bits."""

from dataclasses import replace

from msgspec.structs import replace as with_fields

from numstab_core.analyses.trace.calibration import CalibratedScheme
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.progress import Progress
from numstab_core.engine.evaluate import evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.judgement import Judgement
from numstab_core.engine.precision import expand_recipe, other_16_bit_format
from numstab_core.engine.schemes import PRESETS
from numstab_core.models.sources.cluster_workers import workers_in_fewer_bits
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.checks import CheckStatus, held_against
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.verdicts import worst_first
from numstab_core.results.vocabulary import Severity, Verdict
from numstab_core.rules.outputs import AS_SERVED, ServedScheme


def with_serving(
    run: Run, scheme: CalibratedScheme, model: LoadedModel, run_options: RunOptions, progress: Progress
) -> Run:
    """A scheme's trace, which was run in fp32, held to what the scheme does in 16 bits.

    A server takes the type that the model is stored in. For fp32 it may take fp16, which every GPU has. A graph's
    runtime does compute in fp32.
    """
    name, reference = scheme.asked.scheme.name, model.executable
    if run.verdict != Verdict.SAFE or name not in PRESETS or reference.is_graph:
        return run

    def judged_in(format: str) -> Judgement:
        progress(0.95, f"as it is served, in {format}")
        rest = reference.precision_for(expand_recipe(reference.usual_recipe, format))
        candidate = reference.under(replace(scheme, asked=replace(scheme.asked, rest=rest)).precision)
        with workers_in_fewer_bits(model, reference, run_options) as workers:
            (evaluation,) = evaluate(reference, [candidate], model.task, model.batches, workers=workers)
        return judge(evaluation, run.thresholds).without_trace()

    format = model.stored_in.name if model.stored_in.name in MODEL_FORMATS else "fp16"
    served = judged_in(format)
    if served.verdict is Verdict.SAFE:
        return replace(run, evidence=f"{run.evidence} It is also safe as it is served, with the rest in {format}.")

    other = other_16_bit_format(format)
    unmet = [check for check in served.checks if check.status != CheckStatus.PASSED]
    worst = max(unmet, key=lambda check: CheckStatus(check.status).rank)
    case = ServedScheme(name, format, served.verdict, worst.text, other, judged_in(other).verdict)
    finding = AS_SERVED.choose(case)
    details = TraceDetails.of(run)
    return replace(
        run,
        verdicts={name: Severity(finding.severity).verdict},
        findings=worst_first([finding, *run.findings]),
        details=with_fields(details, checks=list(held_against(details.checks, [finding]))).as_dict(),
    )
