"""Traces a model under any number of Precisions: a verdict from all its batches, and blame from the worst few."""

from collections.abc import Sequence
from dataclasses import replace

from numstab_core.analyses.trace.calibration import CalibratedScheme, SchemeOptions, quantised_on
from numstab_core.analyses.trace.graph_precision import on_graph
from numstab_core.analyses.trace.trace_result import Overall, name_of, trace_precision
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions, checked_forecast
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress, part_of
from numstab_core.engine.baseline import Baseline, overflows_on_both_sides, recorded_baseline
from numstab_core.engine.evaluate import Sweep, are_few, sweep, worst_batches
from numstab_core.engine.executable import Runner
from numstab_core.engine.precision import Precision, expand_recipe
from numstab_core.models.sources.subject import EvalSet, GraphSubject, Subject
from numstab_core.models.tasks.generated_text import writer_for
from numstab_core.numerics.formats import FP32, FP64, MODEL_FORMATS
from numstab_core.results.run import Run
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_first, worst_verdict
from numstab_core.results.vocabulary import Recipe, Role, Verdict
from numstab_core.rules.outputs import DOUBTFUL_REFERENCE, OUTPUT, DoubtfulReference, Output

SURVEYED = len(Recipe) * len(MODEL_FORMATS)
_SWEEP_SHARE = 0.6  # of the progress bar


def trace_all_recipes(subject: Subject | GraphSubject, effort: RunOptions, progress: Progress) -> dict[str, Run]:
    """Under every recipe and format that applies, by names such as "cast fp16", the worst first."""
    precisions = [expand_recipe(recipe, format) for format in MODEL_FORMATS for recipe in _recipes(subject)]
    return dict(sorted(trace_each(subject, precisions, effort, Thresholds(), progress).items(), key=_badness))


def _recipes(subject: Subject | GraphSubject) -> list[Recipe]:
    if isinstance(subject, GraphSubject):
        return [Recipe.CAST]
    return [recipe for recipe in Recipe if recipe is not Recipe.LOAD or is_pretrained(subject.model)]


def _badness(item: tuple[str, Run]) -> int:
    return -Verdict(item[1].verdict).rank


def trace_each(
    subject: Subject | GraphSubject,
    candidates: Sequence[Precision | SchemeOptions],
    effort: RunOptions,
    thresholds: Thresholds,
    progress: Progress,
) -> dict[str, Run]:
    """By name, in their order. They share the reference's runs. Gradients are traced too if `effort` allows."""
    runs = _traced(subject, candidates, effort, thresholds, progress)
    site = next(filter(None, map(_overflow_in_reference, runs.values())), None)
    if site is None or not isinstance(subject, Subject) or effort.reference is not FP32:
        return runs
    try:
        return _traced(subject, candidates, replace(effort, reference=FP64), thresholds, progress)
    except NumstabError as error:  # it does not fit, or cannot run in float64
        doubt = DOUBTFUL_REFERENCE.choose(DoubtfulReference(site, str(error)))
        return {name: _with_finding(run, doubt) for name, run in runs.items()}


def _overflow_in_reference(run: Run) -> Site | None:
    """A run that is unsafe needs no second opinion."""
    ops = run.table[(run.table["role"] == Role.ACTIVATION) & (run.table["inf"] > 0)]
    for row in ops.to_dict("records") if run.verdict != Verdict.UNSAFE else ():
        if overflows_on_both_sides(row["op"], row["dtype"], row["max"], row["inf"], row["mismatched"]):
            return Site(row["module"], row["op"], row["line"])
    return None


def _with_finding(run: Run, finding: Finding) -> Run:
    verdicts = {format: worst_verdict([own, verdict_of([finding])]) for format, own in run.verdicts.items()}
    return replace(run, findings=worst_first([*run.findings, finding]), verdicts=verdicts)


def _traced(
    subject: Subject | GraphSubject,
    candidates: Sequence[Precision | SchemeOptions],
    effort: RunOptions,
    thresholds: Thresholds,
    progress: Progress,
) -> dict[str, Run]:
    with isolated(effort.device):
        runner, pairs = _ready(subject, candidates, effort, progress)
        precisions, names = [precision for precision, _ in pairs], [name_of(*pair) for pair in pairs]
        interim = _Interim(subject, names, thresholds, progress)
        overalls: Sequence[Overall | None] = [None] * len(precisions)
        if not are_few(subject.positions):
            sweeps = sweep(runner, subject.task, precisions, interim.report)
            chosen = (worst_batches(swept, subject.positions, thresholds.min_headroom_bits) for swept in sweeps)
            overalls = list(map(Overall, sweeps, map(sorted, chosen)))
            progress = part_of(progress, _SWEEP_SHARE, 1, interim.text)
        writer, runs, baselines = writer_for(runner, subject.task), [], dict[tuple[int, ...], Baseline]()
        for index, (precision, overall) in enumerate(zip(precisions, overalls, strict=True)):
            stage = part_of(progress, index / len(precisions), (index + 1) / len(precisions))
            if (places := tuple(overall.blamed if overall else range(len(subject.batches)))) not in baselines:
                baselines.clear()  # one at a time is all that was forecast
                worst = [subject.batches[place] for place in places]
                baselines[places] = recorded_baseline(runner.with_batches(worst), subject.task)
            manner = bool(effort.whole_copies), stage, overall, writer, pairs[index][1]
            runs.append(trace_precision(subject, baselines[places], precision, thresholds, *manner))
    return dict(zip(names, runs, strict=True))


def _ready(
    subject: Subject | GraphSubject,
    candidates: Sequence[Precision | SchemeOptions],
    effort: RunOptions,
    progress: Progress,
) -> tuple[Runner, list[tuple[Precision, CalibratedScheme | None]]]:
    if isinstance(subject, GraphSubject):
        subject.check_runnable(effort)
        progress(0, f"Running {subject.label} in fp32")
        return subject.runner, [(on_graph(subject, each), None) for each in candidates]
    forecast = checked_forecast(subject.label, subject.model, subject.batches, effort)
    progress(0, f"Expect {forecast}: running {subject.label} in {effort.reference.name}")
    runner = TorchRunner(subject, effort.device, effort.reference)
    asked = [each for each in candidates if isinstance(each, SchemeOptions)]
    found = iter(quantised_on(runner, asked) if asked else ())
    made = (next(found) if isinstance(each, SchemeOptions) else each for each in candidates)
    return runner, [(each.precision, each) if isinstance(each, CalibratedScheme) else (each, None) for each in made]


class _Interim:
    """Reports each candidate's verdict on the batches so far, which comes within seconds and then firms up."""

    def __init__(self, subject: EvalSet, names: list[str], thresholds: Thresholds, progress: Progress) -> None:
        self._subject, self._names, self._thresholds, self._progress = subject, names, thresholds, progress
        self._due, self.text = 1, ""

    def report(self, sweeps: list[Sweep]) -> None:
        done, total = len(sweeps[0].tallies), len(self._subject.batches)
        if done >= min(self._due, total):
            self._due = done + 1 + done // 8  # pooling takes longer as the batches add up
            by_verdict: dict[Verdict, list[str]] = {}
            for name, swept in zip(self._names, sweeps, strict=True):
                output = Output(self._subject.task.outcome(swept.tallies), self._thresholds, name)
                by_verdict.setdefault(OUTPUT.verdict(output), []).append(name)
            verdicts = (
                f"{verdict} in {listed(by_verdict[verdict])}" for verdict in reversed(Verdict) if verdict in by_verdict
            )
            self.text = f"So far, on {done:,} of {total:,} inputs, the output is {'; '.join(verdicts)}"
        self._progress(_SWEEP_SHARE * done / total, self.text)
