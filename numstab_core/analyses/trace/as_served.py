"""Runs quantised layers as a server does, with all the rest of the model in 16 bits."""

from collections.abc import Sequence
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
from numstab_core.engine.quantising.schemes import PRESETS
from numstab_core.models.sources.cluster_workers import workers_in_fewer_bits
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.checks import CheckName
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Recipe, Verdict
from numstab_core.rules.running.serving import AS_SERVED, ServedModel


@dataclass(frozen=True)
class Serving:
    """A model whose layers are `quantised`, and which has been judged with the rest in fp32."""

    model: LoadedModel
    quantised: Precision
    batches: Sequence[Batch]
    thresholds: Thresholds
    workers: Workers | None = None

    @property
    def format(self) -> str:
        """The type that the model is stored in. For fp32, a server may take fp16, which every GPU has."""
        stored_in = self.model.stored_in.name
        return stored_in if stored_in in MODEL_FORMATS else "fp16"

    def evaluated_in(self, format: str) -> Evaluation:
        reference, quantised = self.model.executable, self.quantised
        served = replace(
            reference.usual_precision(format), layers=quantised.layers, caches=quantised.caches, scheme=quantised.scheme
        )
        (evaluation,) = evaluate(
            reference, [reference.under(served)], self.model.task, self.batches, workers=self.workers
        )
        return evaluation

    def objection(self, evaluation: Evaluation, verdict_in_fp32: Verdict) -> Finding | None:
        """A finding if the evaluation in the server's format is the worse. It says how the other format does."""
        verdict = judge(evaluation, self.thresholds).verdict
        if verdict.rank <= verdict_in_fp32.rank:
            return None
        other = other_16_bit_format(self.format)
        other_verdict = judge(self.evaluated_in(other), self.thresholds).verdict
        return AS_SERVED.choose(ServedModel(self.quantised.name, self.format, verdict, other, other_verdict))

    def held_against(self, judgement: Judgement) -> Judgement:
        """The judgement with the rest in fp32, with an objection if the model does worse as it is served."""
        if judgement.verdict is Verdict.UNSAFE:
            return judgement
        objection = self.objection(self.evaluated_in(self.format), judgement.verdict)
        return judgement.with_findings(objection) if objection else judgement


def with_serving(
    run: Run, scheme: CalibratedScheme, model: LoadedModel, run_options: RunOptions, progress: Progress
) -> Run:
    """A named scheme's trace in fp32, or else its trace as it is served, if that is worse.

    A graph's runtime does compute in fp32.
    """
    reference = model.executable
    if run.verdict == Verdict.UNSAFE or scheme.asked.scheme.name not in PRESETS or reference.is_graph:
        return run
    with workers_in_fewer_bits(model, reference, run_options) as workers:
        serving = Serving(model, scheme.precision, model.batches, run.thresholds, workers)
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
