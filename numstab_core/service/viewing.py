"""What a page shows of an answer under the user's choices, and the follow-ups that would fill its gaps."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.engine.quantising.schemes import USUAL_SCHEMES
from numstab_core.examples.catalogue import EXAMPLES, EXHIBITS
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run, only_formats
from numstab_core.results.showing.format_rows import FormatRow, awaiting_a_run, format_rows, rows_of_traces
from numstab_core.results.showing.kinds import presentation
from numstab_core.results.showing.recommendation import holds_weights
from numstab_core.results.table import has_steps
from numstab_core.results.verdicts import Thresholds, verdict_of
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.rules.running.scan_with_output import judge_by_output
from numstab_core.rules.stored.stored_table import judge_tensors
from numstab_core.service.answers import Answer, QuantisedModel
from numstab_core.service.requests import (
    DiffRequest,
    FollowUp,
    InputSpec,
    MeasureSensitivity,
    OpenRequest,
    ScanMoreFormats,
    TraceRecipe,
    TraceRequest,
    TraceSchemes,
)
from numstab_core.tensors.converting.mix_search import MixSearch, formats_needed
from numstab_core.training.analysis import what_if
from numstab_core.training.loss_scaler import LossScaler

USUAL_FORMATS = ("fp16", "bf16", "fp8_e4m3:channel", "int8:channel", "int4:group64")
CHEAP_VALUES = 200_000_000  # the sensitivity of a model of this size takes about a minute of two cores


@dataclass(frozen=True)
class View:
    """One of an answer's runs, judged under the sidebar's formats and thresholds. `shell.begin` gives it to a page."""

    answer: Answer
    variant: str  # the run's key in `answer.runs`
    run: Run

    @property
    def has_tensors(self) -> bool:
        """Whether the tensors can be read again. Those of saved results, and of a model's run, cannot."""
        return self.variant in self.answer.files.scanned

    @property
    def full_run(self) -> Run:
        """The run with every format, as it was first judged."""
        return self.answer.runs[self.variant]

    def with_variant(self, variant: str) -> "View":
        """View another of the answer's runs. Two that were scanned here are judged alike, and saved ones as saved."""
        if variant == self.variant:
            return self
        if self.has_tensors and variant in self.answer.files.scanned:
            return view_of(self.answer, variant, list(self.run.verdicts), self.run.thresholds)
        return view_of(self.answer, variant)


def usual_formats(answer: Answer, variant: str) -> list[str]:
    """The formats that show until the user chooses. For saved results, those are all that were saved."""
    if variant in answer.files.scanned:
        return list(USUAL_FORMATS)
    return list(answer.runs[variant].verdicts)


def view_of(answer: Answer, variant: str, formats: Sequence[str] = (), thresholds: Thresholds | None = None) -> View:
    """Judge one of an answer's runs for a page: by default in the usual formats, and by the run's own thresholds."""
    run = answer.runs[variant]
    if not presentation(run).rejudged:
        return View(answer, variant, run)
    scanned_formats = [name for name in formats if name in run.verdicts]
    run = only_formats(run, scanned_formats or usual_formats(answer, variant))
    if thresholds and thresholds != run.thresholds:
        run = judge_tensors(run, thresholds)
    if answer.sensitivity:
        estimates = answer.sensitivity.estimates
        run = judge_by_output(
            run,
            answer.sensitivity.format_results,
            estimates.harms,
            estimates.logits,
            estimates.evidence,
            estimates.made_up,
        )
    return View(answer, variant, run)


def rows_of(view: View) -> list[FormatRow]:
    """Every format, recipe and scheme that the view's subject has been judged in."""
    answer = view.answer
    if isinstance(answer.request, TraceRequest):
        return rows_of_traces(answer.runs)
    rows = format_rows(view.run)
    return awaiting_a_run(rows) if can_run_model(view) or answer.is_graph else rows


def runs_by_format(view: View) -> dict[str, Run]:
    """The Run for each format that can be drawn beside the view's own. For a trace, those are of the same recipe."""
    if not isinstance(view.answer.request, TraceRequest):
        return dict.fromkeys(view.run.table["format"].unique(), view.run)
    recipe = TraceDetails.of(view.run).recipe
    traces = [view.answer.runs[row.name] for row in rows_of(view)]
    alike = [run for run in traces if TraceDetails.of(run).recipe is recipe and not awaits_blame(run)]
    return {format: run for run in (*alike, view.run) for format in run.verdicts}


def could_be_put_in_a_model(view: View) -> bool:
    """Whether the view is of one checkpoint's weights, which nothing has been able to run."""
    answer = view.answer
    is_one_checkpoint = view.has_tensors and len(answer.runs) == 1 and not has_steps(view.run.table)
    lacks_a_model = answer.model is None or bool(answer.run_error)
    return is_one_checkpoint and lacks_a_model and view.run.kind == RunKind.SCAN and holds_weights(view.run)


def running_verdict(answer: Answer, format: str) -> Verdict | None:
    """The verdict of running an opened checkpoint's whole model in a format. None if it has not been run in it."""
    if not answer.sensitivity or format not in answer.sensitivity.format_results:
        return None
    return verdict_of(answer.sensitivity.format_results[format].findings)


def is_ranking(answer: Answer) -> bool:
    """Whether its runs are of several candidates for one model."""
    return isinstance(answer.request, DiffRequest) and bool(answer.request.others)


def has_torch_model(answer: Answer) -> bool:
    return answer.model is not None and not answer.is_graph


def can_run_model(view: View) -> bool:
    """Whether the view is of a checkpoint whose model can be run, as far as is known yet."""
    return view.has_tensors and has_torch_model(view.answer) and not view.answer.run_error


def runs_model_unasked(view: View) -> bool:
    """Whether a page may run the checkpoint's model without a click: it is small, or the user gave it inputs."""
    request = view.answer.request
    has_inputs = isinstance(request, OpenRequest) and request.inputs != InputSpec()
    return has_inputs or (view.full_run.coverage.measured <= CHEAP_VALUES and not view.answer.draws)


def missing_scan(view: View, formats: Sequence[str]) -> FollowUp | None:
    """The follow-up that scans those of `formats` that the view lacks, if there are any."""
    missing = tuple(name for name in formats if name not in view.full_run.verdicts)
    return ScanMoreFormats(missing) if missing and view.has_tensors else None


def missing_sensitivity(view: View, more_formats: Sequence[str] = ()) -> FollowUp | None:
    """The follow-up that judges the view's formats by the output, and estimates harms in `more_formats` too."""
    if not can_run_model(view):
        return None
    to_estimate = formats_needed([*view.run.verdicts, *more_formats], {})
    to_evaluate = list(view.run.verdicts)
    known = view.answer.sensitivity
    if known:
        to_estimate = [name for name in to_estimate if name not in known.estimated_formats]
        to_evaluate = [name for name in to_evaluate if name not in known.format_results]
    if not to_estimate and not to_evaluate:
        return None
    return MeasureSensitivity(estimated_formats=tuple(to_estimate), evaluated_formats=tuple(to_evaluate))


def missing_schemes(answer: Answer) -> FollowUp | None:
    """The follow-up that adds the usual quantised schemes to a model's run, if it lacks any."""
    if not isinstance(answer.request, TraceRequest) or answer.quantise_error:
        return None
    if all(scheme in answer.runs for scheme in USUAL_SCHEMES):
        return None
    return TraceSchemes(USUAL_SCHEMES)


def awaits_blame(run: Run) -> bool:
    """Whether the run has its verdict, and its ops have not been traced."""
    return run.kind == RunKind.TRACE and TraceDetails.of(run).awaits_blame


def missing_blame(view: View) -> FollowUp | None:
    """The follow-up that traces what is shown, if it has not been. A recipe's formats are drawn side by side."""
    if not (isinstance(view.answer.request, TraceRequest) and awaits_blame(view.run)):
        return None
    details = TraceDetails.of(view.run)
    if details.scheme:
        return TraceSchemes((view.variant,))
    waiting = (row for row in rows_of(view) if awaits_blame(view.answer.runs[row.name]))
    return TraceRecipe(details.recipe, tuple(row.format for row in waiting if row.recipe is details.recipe))


def traces_schemes_unasked(answer: Answer) -> bool:
    """Whether a page may try the usual schemes without a click.

    A large model takes long, and each of the gallery's exhibits is about one fault in 16 bits, so those wait.
    """
    is_exhibit = answer.model is not None and answer.model.location in EXHIBITS
    return 0 < answer.parameter_count <= CHEAP_VALUES and not (is_exhibit or answer.draws)


def can_be_quantised(view: View) -> bool:
    """Whether the view is of a model whose layers could be quantised.

    Nothing could load a quantised example, or a quantised diffusers model.
    """
    answer = view.answer
    if answer.model is None or answer.draws or answer.model.location in EXAMPLES:
        return False
    return view.has_tensors


def scores_for(answer: Answer, settings: QuantizeSettings) -> LayerScores | None:
    """The answer's layer scores that serve a search with these settings, if it has any."""
    return next((scores for scores in answer.layer_scores if scores.covers(settings)), None)


@dataclass(frozen=True)
class QuantisedSearch:
    """The mixes of a model's layers, with the models that have been written from the same scores."""

    scores: LayerScores
    mixes: MixSearch
    models: list[QuantisedModel]  # the latest last
    correction: float  # the estimates in `mixes` were multiplied by it, to agree with the latest model

    def model_for(self, settings: QuantizeSettings, budget: Budget) -> QuantisedModel | None:
        """The latest model that was written with just these settings and this budget."""
        for model in reversed(self.models):
            if model.settings == settings and model.budget == budget:
                return model
        return None


def quantised_search(answer: Answer, settings: QuantizeSettings) -> QuantisedSearch | None:
    """Search the mixes that these settings allow. None until the layers have been scored for them."""
    scores = scores_for(answer, settings)
    if scores is None:
        return None
    models = [model for model in answer.quantised_models if scores_for(answer, model.settings) is scores]
    correction = 1.0
    if models:
        latest = models[-1].result
        correction = scores.correction(latest.estimate, scores.harm_in(latest.held_out))
    return QuantisedSearch(
        scores=scores, mixes=scores.search(settings.formats, correction), models=models, correction=correction
    )


def narrow_activations(run: Run) -> pd.DataFrame:
    """A trace's rows for the activations that are computed in the traced format, and not in the reference's."""
    return run.table.query("role == 'activation' and dtype == format and dtype != reference")


def replay_dynamic_scaler(run: Run, mode: str, first_scale: float, interval: int) -> tuple[pd.DataFrame, float]:
    """Replay a recording under a dynamic loss scaler. Returns each step's scale and skip, and the scale at the end."""
    scaler = LossScaler(
        first_scale, growth_interval=interval, min_scale=min(first_scale, 1), max_scale=max(first_scale, 2.0**32)
    )
    compute_format, _ = what_if.MODES[mode]
    steps = what_if.replay(run, scaler, compute_format)
    return steps, scaler.get_scale()
