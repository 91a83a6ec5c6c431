"""Runs quantised layers as a server does, with all the rest of the model in 16 bits."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from msgspec.structs import replace as with_fields

from numstab_core.analyses.trace.calibration import CalibratedScheme
from numstab_core.analyses.trace.trace_result import trace_result, verdict_result
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.progress import Progress
from numstab_core.engine.evaluate import Evaluation, Workers, evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.engine.precision import Precision, other_16_bit_format
from numstab_core.exporters.compressed_tensors.writable_formats import needs_bf16
from numstab_core.models.sources.cluster_workers import workers_in_fewer_bits
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import MODEL_FORMATS, Format
from numstab_core.numerics.scaled.targets import Target, parse_target
from numstab_core.results.checks import CheckName, is_about_range
from numstab_core.results.details import OutputScore, TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Recipe, Verdict
from numstab_core.rules.running.serving import AS_SERVED, ServedModel

_FAR_WORSE = 2  # times the harm with the rest in fp32, whose figures would then mislead


def server_formats(stored_in: Format, weights: Iterable[Target]) -> tuple[str, ...]:
    """The types that a model with such weights can be served in, of which it gets the first.

    That is the type that it is stored in. For fp32, a server may take fp16, which every GPU has.
    """
    if any(map(needs_bf16, weights)):
        return ("bf16",)
    usual = stored_in.name if stored_in.name in MODEL_FORMATS else "fp16"
    return usual, other_16_bit_format(usual)


def _weight_formats(precision: Precision) -> list[Target]:
    names = {layer.weights.format for layer in precision.layers.values() if layer.weights}
    return list(map(parse_target, names))


@dataclass(frozen=True)
class Serving:
    """A model with quantised layers, which has been judged with the rest in fp32."""

    name: str  # that its verdict is filed under
    formats: tuple[str, ...]  # from `server_formats`
    evaluated_in: Callable[[str], Evaluation]  # with the rest in that format
    thresholds: Thresholds

    @property
    def format(self) -> str:
        return self.formats[0]

    @staticmethod
    def of(
        model: LoadedModel,
        quantised: Precision,
        batches: Sequence[Batch],
        thresholds: Thresholds,
        workers: Workers | None = None,
    ) -> "Serving":
        """For a model whose layers numstab rounds itself, as `quantised` says."""
        reference = model.executable

        def evaluated_in(format: str) -> Evaluation:
            rest = reference.usual_precision(format)
            served = replace(rest, layers=quantised.layers, caches=quantised.caches, scheme=quantised.scheme)
            (evaluation,) = evaluate(reference, [reference.under(served)], model.task, batches, workers=workers)
            return evaluation

        formats = server_formats(model.stored_in, _weight_formats(quantised))
        return Serving(quantised.name, formats, evaluated_in, thresholds)

    def judged_in(self, format: str) -> Judgement:
        return judge(self.evaluated_in(format), self.thresholds).without_trace()

    def objection(self, served: Judgement, verdict_in_fp32: Verdict) -> Finding | None:
        """A finding if the judgement in the server's format is the worse. It says how the other format does."""
        if served.verdict.rank <= verdict_in_fp32.rank and not any(map(is_about_range, served.objections)):
            return None
        other = next(((format, self.judged_in(format).verdict) for format in self.formats[1:]), None)
        return AS_SERVED.choose(ServedModel(self.name, self.format, served.verdict, other))

    def held_against(self, judgement: Judgement) -> Judgement:
        """The judgement with the rest in fp32, with an objection and any overflow, if it does worse as it is served."""
        if judgement.verdict is Verdict.UNSAFE:
            return judgement
        served = self.judged_in(self.format)
        objection = self.objection(served, judgement.verdict)
        if objection is None:
            return judgement
        causes = filter(is_about_range, judge(served.evaluation, self.thresholds, explain=True).objections)
        return judgement.with_findings(objection, *(replace(cause, format=self.name) for cause in causes))


def with_serving(
    run: Run, scheme: CalibratedScheme, model: LoadedModel, run_options: RunOptions, progress: Progress
) -> Run:
    """A scheme's trace in fp32, or else its trace as it is served, if that has a worse verdict or far more error."""
    reference, details = model.executable, TraceDetails.of(run)
    if run.verdict == Verdict.UNSAFE or not scheme.is_served:
        return run
    with workers_in_fewer_bits(model, reference, run_options) as workers:
        serving = Serving.of(model, scheme.precision, model.batches, run.thresholds, workers)
        progress(0.9, f"as it is served, in {serving.format}")
        served = serving.judged_in(serving.format)
        objection = serving.objection(served, Verdict(run.verdict))
    has_far_more_error = _is_far_worse(OutputScore.of(served.output.outcome), details.output)
    if not (objection or (has_far_more_error and served.verdict == run.verdict)):
        how = "as from_pretrained loads it in" if reference.usual_recipe is Recipe.LOAD else "cast to"
        note = f"Its figures are with the rest in fp32. Its verdict is no worse {how} {serving.format}."
        return _with_note(run, note)

    scheme = scheme.with_rest(reference.usual_precision(serving.format))
    explain = bool(objection) or not details.awaits_blame
    unread = (*model.unread, *scheme.calibration.left_out)
    judgement = judge(served.evaluation, run.thresholds, unread=unread, explain=explain)
    if explain:
        worse = trace_result(model, reference, judgement, scheme, backward=False, progress=progress)
    else:
        worse = verdict_result(model, reference, judgement, scheme)
    details = with_fields(TraceDetails.of(worse), size=details.size)  # a server changes no file's size
    return replace(worse, findings=(*filter(None, [objection]), *worse.findings), details=details.as_dict())


def _is_far_worse(output: OutputScore, than: OutputScore) -> bool:
    if output.kl is not None and than.kl is not None:
        return output.kl > _FAR_WORSE * than.kl
    return than.sqnr_db - output.sqnr_db > 10 * math.log10(_FAR_WORSE)


def _with_note(run: Run, note: str) -> Run:
    """Add a sentence to the check that says what was run."""
    details = TraceDetails.of(run)
    checks = [
        replace(check, text=f"{check.text} {note}") if check.name == CheckName.RAN else check
        for check in details.checks
    ]
    return replace(run, details=with_fields(details, checks=checks).as_dict())
