"""Traces one model in any number of formats, recipes and schemes, which share the reference's runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from numstab_core.analyses.trace.as_served import with_serving
from numstab_core.analyses.trace.calibration import CalibratedScheme, SchemeOptions, calibrate_schemes
from numstab_core.analyses.trace.trace_result import trace_result, verdict_result
from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import Evaluation, evaluate, evaluate_while_tracing
from numstab_core.engine.judge import BaselineCache, judge, judge_if_plainly_sound, verdict_so_far
from numstab_core.engine.precision import Precision, expand_recipe
from numstab_core.engine.tracing.worst_batches import fit_in_one_trace
from numstab_core.models.sources.cluster_workers import workers_in_fewer_bits
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe, Verdict

MOST_RECIPES_AND_FORMATS = len(Recipe) * len(MODEL_FORMATS)
_EVALUATION_SHARE = 0.6  # of the progress bar


@dataclass(frozen=True)
class _Candidate:
    precision: Precision
    scheme: CalibratedScheme | None = None  # if it is quantised

    @property
    def name(self) -> str:
        """Such as "cast fp16" or "W4A16"."""
        name = self.scheme.asked.title if self.scheme else self.precision.format
        return f"{self.precision.recipe} {name}" if self.precision.format in MODEL_FORMATS else name


def trace_all_recipes(model: LoadedModel, run_options: RunOptions, progress: Progress) -> dict[str, Run]:
    """Judge each recipe and format that applies. The worst comes first, and sound ones may await their blame."""
    precisions = [expand_recipe(recipe, format) for format in MODEL_FORMATS for recipe in model.executable.recipes]
    runs = trace_each(
        model, precisions, run_options, Thresholds(), progress, explains_all=bool(run_options.whole_copies)
    )
    worst_first = sorted(runs, key=lambda name: -Verdict(runs[name].verdict).rank)
    return {name: runs[name] for name in worst_first}


def trace_each(
    model: LoadedModel,
    asked: Sequence[Precision | SchemeOptions],
    run_options: RunOptions,
    thresholds: Thresholds,
    progress: Progress,
    explains_all: bool = True,
) -> dict[str, Run]:
    """A Run for each candidate, by names such as "cast fp16". Gradients are traced too if `run_options` allows.

    Without `explains_all`, a sound candidate gets only its verdict, unless it has the recipe that is shown first.
    """
    with isolated(run_options.device):
        reference = model.executable.prepared(run_options, model.batches, progress)
        candidates = _candidates(reference, model, asked)
        executables = [reference.under(candidate.precision) for candidate in candidates]
        if fit_in_one_trace([model.task.size_of(batch) for batch in model.batches]):
            evaluations = evaluate_while_tracing(reference, executables, model.task, model.batches)
        else:
            interim = _InterimVerdicts([candidate.name for candidate in candidates], thresholds, progress)
            with workers_in_fewer_bits(model, reference, run_options) as workers:
                evaluations = evaluate(
                    reference, executables, model.task, model.batches, after_batch=interim.report, workers=workers
                )
            progress = stage_progress(progress, _EVALUATION_SHARE, 1, interim.text)

        may_wait = [] if explains_all else _of_other_recipes_than_the_worst(evaluations, thresholds)
        baselines = BaselineCache()
        runs = {}
        for index, (candidate, evaluation) in enumerate(zip(candidates, evaluations, strict=True)):
            stage = stage_progress(progress, index / len(asked), (index + 1) / len(asked), f"Running {candidate.name}")
            unread = (*model.unread, *(candidate.scheme.calibration.left_out if candidate.scheme else ()))
            judgement = judge_if_plainly_sound(evaluation, thresholds, unread) if index in may_wait else None
            if judgement:
                runs[candidate.name] = verdict_result(model, reference, judgement, candidate.scheme)
                continue
            judgement = judge(evaluation, thresholds, unread=unread, explain=True, baselines=baselines, progress=stage)
            backward = bool(run_options.whole_copies)
            run = trace_result(model, reference, judgement, candidate.scheme, backward, stage)
            del judgement  # it holds a baseline, and there is only room for one
            if candidate.scheme:
                run = with_serving(run, candidate.scheme, replace(model, executable=reference), run_options, stage)
            runs[candidate.name] = run
    return runs


def _of_other_recipes_than_the_worst(evaluations: Sequence[Evaluation], thresholds: Thresholds) -> list[int]:
    """The indices of the candidates whose recipe is not the worst one's. It is empty until they have their scores."""
    if not evaluations[0].results:
        return []
    worst = max(evaluations, key=lambda evaluation: verdict_so_far(evaluation, thresholds).rank)
    recipes = [evaluation.candidate.precision.recipe for evaluation in evaluations]
    return [index for index, recipe in enumerate(recipes) if recipe != worst.candidate.precision.recipe]


def _candidates(
    reference: BackendModel, model: LoadedModel, asked: Sequence[Precision | SchemeOptions]
) -> list[_Candidate]:
    """What was asked for, as it applies to this model."""
    schemes = [options for options in asked if isinstance(options, SchemeOptions)]
    calibrated = iter(calibrate_schemes(reference, model.batches, schemes) if schemes else ())
    candidates = []
    for options in asked:
        if isinstance(options, SchemeOptions):
            scheme = next(calibrated)
            candidates.append(_Candidate(scheme.precision, scheme))
        else:
            candidates.append(_Candidate(reference.precision_for(options)))
    return candidates


class _InterimVerdicts:
    """Reports the candidates that have failed on the batches so far. None is called safe before the judge has ruled."""

    def __init__(self, names: list[str], thresholds: Thresholds, progress: Progress) -> None:
        self.text = ""
        self._names = names
        self._thresholds = thresholds
        self._progress = progress
        self._next_update = 1  # after this many batches

    def report(self, evaluations: list[Evaluation]) -> None:
        done = len(evaluations[0].results)
        total = len(evaluations[0].batches)
        if done >= min(self._next_update, total):
            self._next_update = done + 1 + done // 8  # pooling takes longer as the batches add up
            self.text = f"So far, on {done:,} of {total:,} inputs, {self._verdicts_text(evaluations)}"
        self._progress(_EVALUATION_SHARE * done / total, self.text)

    def _verdicts_text(self, evaluations: list[Evaluation]) -> str:
        names_by_verdict: dict[Verdict, list[str]] = {verdict: [] for verdict in reversed(Verdict)}
        for name, evaluation in zip(self._names, evaluations, strict=True):
            names_by_verdict[verdict_so_far(evaluation, self._thresholds)].append(name)
        del names_by_verdict[Verdict.SAFE]
        trouble = [f"{verdict} in {listed(names)}" for verdict, names in names_by_verdict.items() if names]
        return f"the output is {'; '.join(trouble)}" if trouble else "there is no verdict"
