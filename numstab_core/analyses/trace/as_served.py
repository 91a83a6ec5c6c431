"""Runs quantised layers as a server does, with all the rest of the model in 16 bits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from msgspec.structs import replace as with_fields

from numstab_core.analyses.trace.calibration import CalibratedScheme
from numstab_core.analyses.trace.trace_result import trace_result
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.progress import Progress
from numstab_core.engine.evaluate import Evaluation, Workers, evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.engine.precision import Precision, other_16_bit_format
from numstab_core.models.sources.cluster_workers import workers_in_fewer_bits
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import MODEL_FORMATS, Format
from numstab_core.results.checks import CheckName, is_about_range
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Recipe, Verdict
from numstab_core.rules.running.serving import AS_SERVED, ServedModel


def server_format(stored_in: Format) -> str:
    """The type that a model is stored in. For fp32, a server may take fp16, which every GPU has."""
    return stored_in.name if stored_in.name in MODEL_FORMATS else "fp16"


@dataclass(frozen=True)
class Serving:
    """A model with quantised layers, which has been judged with the rest in fp32."""

    name: str  # that its verdict is filed under
    format: str  # that a server takes
    evaluated_in: Callable[[str], Evaluation]  # with the rest in that format
    thresholds: Thresholds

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

        return Serving(quantised.name, server_format(model.stored_in), evaluated_in, thresholds)

    def objection(self, evaluation: Evaluation, verdict_in_fp32: Verdict) -> Finding | None:
        """A finding if the evaluation in the server's format is the worse. It says how the other format does."""
        verdict = judge(evaluation, self.thresholds).verdict
        if verdict.rank <= verdict_in_fp32.rank:
            return None
        other = other_16_bit_format(self.format)
        other_verdict = judge(self.evaluated_in(other), self.thresholds).verdict
        return AS_SERVED.choose(ServedModel(self.name, self.format, verdict, other, other_verdict))

    def held_against(self, judgement: Judgement) -> Judgement:
        """The judgement with the rest in fp32, with an objection and any overflow, if it does worse as it is served."""
        if judgement.verdict is Verdict.UNSAFE:
            return judgement
        evaluation = self.evaluated_in(self.format)
        objection = self.objection(evaluation, judgement.verdict)
        if objection is None:
            return judgement
        causes = filter(is_about_range, judge(evaluation, self.thresholds, explain=True).objections)
        return judgement.with_findings(objection, *(replace(cause, format=self.name) for cause in causes))


def with_serving(
    run: Run, scheme: CalibratedScheme, model: LoadedModel, run_options: RunOptions, progress: Progress
) -> Run:
    """A scheme's trace in fp32, or else its trace as it is served, if that is worse."""
    reference = model.executable
    if run.verdict == Verdict.UNSAFE or not scheme.is_served:
        return run
    with workers_in_fewer_bits(model, reference, run_options) as workers:
        serving = Serving.of(model, scheme.precision, model.batches, run.thresholds, workers)
        progress(0.9, f"as it is served, in {serving.format}")
        evaluation = serving.evaluated_in(serving.format)
        objection = serving.objection(evaluation, Verdict(run.verdict))
    if objection is None:
        how = "as from_pretrained loads it in" if reference.usual_recipe is Recipe.LOAD else "cast to"
        return _with_note(run, f"Its figures are with the rest in fp32. It is no worse {how} {serving.format}.")
    judgement = judge(evaluation, run.thresholds, unread=(*model.unread, *scheme.calibration.left_out), explain=True)
    served = scheme.with_rest(reference.usual_precision(serving.format))
    worse = trace_result(model, reference, judgement, served, backward=False, progress=progress)
    details = with_fields(TraceDetails.of(worse), size=TraceDetails.of(run).size)  # a server changes no file's size
    return replace(worse, findings=(objection, *worse.findings), details=details.as_dict())


def _with_note(run: Run, note: str) -> Run:
    """Add a sentence to the check that says what was run."""
    details = TraceDetails.of(run)
    checks = [
        replace(check, text=f"{check.text} {note}") if check.name == CheckName.RAN else check
        for check in details.checks
    ]
    return replace(run, details=with_fields(details, checks=checks).as_dict())
