"""Makes a trace's Run from the judge's findings, with advice that was tried, gradients, a table and evidence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from msgspec.structs import replace as with_fields

from numstab_core.analyses.trace.calibration import CalibratedScheme
from numstab_core.analyses.trace.details.data_details import data_details, generated_text
from numstab_core.analyses.trace.details.diffusion_details import diffusion_details
from numstab_core.analyses.trace.details.neighbourhood import neighbourhood_of_blame
from numstab_core.analyses.trace.details.op_table import trace_table
from numstab_core.analyses.trace.gradients.backward_pass import BackwardPass, trace_backward
from numstab_core.analyses.trace.layer_findings import LayerExplainer
from numstab_core.analyses.trace.tried_advice import with_tried_advice
from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress
from numstab_core.engine.judging.checking import inputs_text
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.engine.precision import IN_FP32, Precision
from numstab_core.engine.quantising.schemes import activations_name
from numstab_core.engine.tracing.blame import Blame
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS
from numstab_core.numerics.scaled.targets import bytes_in
from numstab_core.results.details import ModelSize, OutputScore, SchemeDetails, TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, worst_first
from numstab_core.results.vocabulary import Recipe, RunKind, Severity, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.outputs import OUTPUT, OutputCase, far_logits, verdict_by_error_size
from numstab_core.rules.running.layer_causes import for_quantised_run

_ROOM_DB = 1.0  # that a list of layers to keep leaves on the traced inputs, for the others


def trace_result(
    model: LoadedModel,
    reference: BackendModel,
    judgement: Judgement,
    scheme: CalibratedScheme | None,
    backward: bool,
    progress: Progress,
) -> Run:
    """The Run for a judgement that was asked to explain. `scheme` is given if the candidate is quantised."""
    traced = judgement.op_trace
    assert traced
    precision = traced.run.precision
    thresholds = judgement.output.thresholds

    progress(0.9, "trying remedies")
    can_be_written = isinstance(reference, TorchModel) and is_pretrained(reference.module)
    layers_to_keep: list[str] = []
    if scheme:
        layers = LayerExplainer(scheme, traced.run, traced.blame, traced.baseline.measure, can_be_written)
        findings = _layer_findings(judgement, layers, precision.name)
        layers_to_keep = [] if can_be_written else _layers_to_keep(judgement.output, layers)
    else:
        findings = with_tried_advice(list(judgement.findings), traced.baseline, traced.run, judgement.output)
    backward = backward and not traced.run.raised
    gradients = BackwardPass()
    if backward:
        progress(0.9, "the backward pass")
        gradients = trace_backward(traced, model.task, thresholds, findings)
    judgement = replace(judgement, findings=tuple(findings))
    if gradients.finding:
        judgement = judgement.with_findings(gradients.finding)
    findings = list(judgement.findings)

    details = with_fields(
        _details_of_output(model, reference, judgement, scheme, traced.batch_indices),
        gradients=gradients.score,
        loss_scale=gradients.scales,
        scheme=_scheme_details(scheme, traced.blame, layers_to_keep) if scheme else None,
        neighbourhood=neighbourhood_of_blame(traced.run.ops, findings) if reference.is_graph else None,
    )
    reference_format = traced.baseline.model.reference_format
    run = Run(
        kind=RunKind.TRACE,
        source=model.label,
        table=trace_table(
            traced.run, traced.blame, gradients.gradients, findings, reference_format, reference.numbered_classes()
        ),
        verdicts={precision.name: judgement.verdict},
        findings=worst_first(findings),
        evidence=_evidence(model, reference, judgement, scheme, backward),
        skipped=judgement.unread,
        thresholds=thresholds,
        details=details.as_dict(),
    )
    return with_coverage(run)


def verdict_result(
    model: LoadedModel, reference: BackendModel, judgement: Judgement, scheme: CalibratedScheme | None
) -> Run:
    """The Run for a candidate that was judged and not explained. It has a trace's verdict, and no ops."""
    name = judgement.evaluation.candidate.precision.name
    findings = [*judgement.findings, *OUTPUT.findings(judgement.output)]
    sentences = [inputs_text(judgement.evaluation), *model.notes, *judgement.output.outcome.extent.notes]
    if scheme and judgement.output.outcome.scored:  # its error is that of rounding, in layers that are yet to be named
        findings = [replace(each, kind="rounding") if each.kind == far_logits.kind else each for each in findings]
    if scheme:
        findings = [for_quantised_run(finding, name) for finding in findings]
        sentences[1:1] = scheme.notes
    details = with_fields(
        _details_of_output(model, reference, judgement, scheme, traced_batches=()),
        scheme=_scheme_details(scheme, Blame(), []) if scheme else None,
        awaits_blame=True,
    )
    run = Run(
        kind=RunKind.TRACE,
        source=model.label,
        table=from_rows([]),
        verdicts={name: judgement.verdict},
        findings=worst_first(findings),
        evidence=" ".join(sentences),
        skipped=judgement.unread,
        thresholds=judgement.output.thresholds,
        details=details.as_dict(),
    )
    return with_coverage(run)


def _details_of_output(
    model: LoadedModel,
    reference: BackendModel,
    judgement: Judgement,
    scheme: CalibratedScheme | None,
    traced_batches: Sequence[int],
) -> TraceDetails:
    """The details that need no trace of the ops."""
    precision = judgement.evaluation.candidate.precision
    return TraceDetails(
        recipe=Recipe(precision.recipe),
        device=reference.device_name,
        output=OutputScore.of(judgement.output.outcome),
        generated=generated_text(judgement.evaluation.generation, model.task),
        data=data_details(model, judgement, traced_batches),
        onnx=reference.is_graph,
        checks=list(judgement.checks),
        size=_size(model, reference, precision, scheme),
        diffusion=diffusion_details(model, judgement.evaluation),
    )


def _layer_findings(judgement: Judgement, layers: LayerExplainer, scheme_name: str) -> list[Finding]:
    """The layers that do most harm, with remedies that were run, and then the judge's findings."""
    severity = Severity.of(verdict_by_error_size(judgement.output))
    traced = judgement.op_trace
    assert traced
    overflows_in_16_bits = traced.blame.overflows and traced.run.precision.format in MODEL_FORMATS
    about_layers = [] if overflows_in_16_bits else layers.findings(severity)  # which no layer's rounding explains
    return [*about_layers, *(for_quantised_run(finding, scheme_name) for finding in judgement.findings)]


def _layers_to_keep(output: OutputCase, layers: LayerExplainer) -> list[str]:
    """The layers that must stay unquantised, for a model whose user has to quantise it with another tool."""
    if verdict_by_error_size(output) is Verdict.SAFE:
        return []
    limits = output.thresholds
    with_room = replace(
        limits, risky_sqnr_db=limits.risky_sqnr_db + _ROOM_DB, risky_kl=limits.risky_kl / 10 ** (_ROOM_DB / 10)
    )
    return layers.fewest_to_keep(
        lambda outcome: verdict_by_error_size(replace(output, outcome=outcome, thresholds=with_room)) is Verdict.SAFE
    )


def _size(
    model: LoadedModel, reference: BackendModel, precision: Precision, scheme: CalibratedScheme | None
) -> ModelSize | None:
    """The size of the weights before and after. Under a scheme, all that it does not quantise keeps its type."""
    before = reference.bytes_under(IN_FP32)
    after = reference.bytes_under(scheme.asked.rest if scheme else precision)
    if before is None or after is None:
        return None
    if scheme:
        rest = scheme.asked.rest
        stored_in = model.stored_in if rest is IN_FP32 else FORMATS[rest.model.weights or FP32.name]
        for layer in scheme.layers:
            count, rows, columns = layer.matrices
            format = layer.format_in(scheme.asked.scheme.weights)
            after += count * bytes_in(format, (rows, columns), stored_in.bits // 8) - bytes_in(stored_in, layer.shape)
    return ModelSize(before, after)


def _scheme_details(calibrated: CalibratedScheme, blame: Blame, layers_to_keep: list[str]) -> SchemeDetails:
    scheme = calibrated.asked.scheme
    shares = Counter[str]()
    for op, share in blame.shares.items():
        if op.layer:
            weights_share, inputs_share = op.layer.split(share)
            shares.update({"weights": weights_share, "activations" if op.layer.weights else "kv_cache": inputs_share})
    return SchemeDetails(
        title=calibrated.asked.title,
        weights=scheme.weights.name,
        activations=activations_name(scheme.activations) if scheme.activations else None,
        kv_cache=activations_name(scheme.kv_cache) if scheme.kv_cache else None,
        keep=list(calibrated.asked.keep),
        shares={part: share for part, share in shares.items() if share > 0},
        layers_to_keep=layers_to_keep,
    )


def _evidence(
    model: LoadedModel, reference: BackendModel, judgement: Judgement, scheme: CalibratedScheme | None, backward: bool
) -> str:
    """The paragraph that says what the verdict rests on, and what it leaves out."""
    assert judgement.op_trace
    run = judgement.op_trace.run
    baseline = judgement.op_trace.baseline
    extent = judgement.output.outcome.extent
    against = f"against {baseline.model.reference_format.name}, {reference.describe_run(run.precision)}"
    sentences = [f"{extent}, {counted(len(run.ops), 'op')}, {against}.", inputs_text(judgement.evaluation)]
    if scheme:
        sentences += scheme.notes
        idle = run.precision.layers.keys() - {op.layer.name for op in run.ops if op.layer}
        if idle:
            sentences.append(f"The traced inputs never reach {counted(len(idle), 'layer')}, such as {min(idle)}.")
    traced_batches = len(baseline.batches)
    if traced_batches < len(model.batches):
        what = "ops and gradients" if backward else "ops"
        sentences.append("The verdict and the peaks cover them all.")
        sentences.append(f"The {what} were traced on the worst {traced_batches if traced_batches > 1 else 'one'}.")
    if judgement.output.hidden_slice:
        sentences.append(f"The blame is for the {judgement.output.hidden_slice.name}.")
    sentences += [*model.notes, *extent.notes]
    if run.unmeasured:
        sentences.append(
            f"{counted(len(run.unmeasured), 'op')} could not be measured, such as {run.unmeasured[0].name}."
        )
    reason = baseline.recording.why_no_gradients
    if reason:
        rounded = "each layer alone" if scheme else "groups of ops"
        sentences.append(f"There are no gradients, since {reason}, so the shares come from rounding {rounded}.")
    sentences.append("Other inputs were not checked." if backward else "Gradients and other inputs were not checked.")
    return " ".join(sentences)
