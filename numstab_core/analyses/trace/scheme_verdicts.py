"""Judges several schemes without tracing their layers, which costs more than the verdict does."""

from collections.abc import Sequence

from numstab_core.analyses.trace.as_served import with_serving
from numstab_core.analyses.trace.calibration import CalibratedScheme, SchemeOptions, calibrate_schemes
from numstab_core.analyses.trace.trace_result import verdict_result
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import Evaluation, evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.quantising.schemes import parse_scheme
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds


def judge_schemes(
    model: LoadedModel, names: Sequence[str], run_options: RunOptions, progress: Progress
) -> dict[str, Run]:
    """A Run for each named scheme, with the verdict that a trace would give.

    They run one after another, since there is seldom room for the rounded weights of all.
    """
    with isolated(run_options.device):
        model = model.prepared(run_options)
        model.executable.keep_outputs()
        asked = [SchemeOptions(parse_scheme(name)) for name in names]
        runs = {}
        for index, scheme in enumerate(calibrate_schemes(model.executable, model.batches, asked)):
            stage = stage_progress(progress, index / len(names), (index + 1) / len(names), f"Running {names[index]}")
            run = _judged(model, scheme, stage)
            runs[names[index]] = with_serving(run, scheme, model, run_options, stage)
    return runs


def _judged(model: LoadedModel, scheme: CalibratedScheme, progress: Progress) -> Run:
    def report(evaluations: list[Evaluation]) -> None:
        done = len(evaluations[0].results)
        progress(0.9 * done / len(model.batches), f"input {done:,} of {len(model.batches):,}")

    reference = model.executable
    candidate = reference.under(scheme.precision)
    (evaluation,) = evaluate(reference, [candidate], model.task, model.batches, after_batch=report)
    judgement = judge(evaluation, Thresholds(), unread=(*model.unread, *scheme.calibration.left_out))
    return verdict_result(model, reference, judgement, scheme)
