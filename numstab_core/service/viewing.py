"""One of an answer's runs under the formats and thresholds that a page has chosen, and what that still lacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from numstab_core.analyses.quantize.quantize_options import Settings
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.engine.schemes import USUAL_SCHEMES
from numstab_core.examples.catalogue import EXAMPLES
from numstab_core.results.run import Run, only_formats
from numstab_core.results.showing.kinds import presentation
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.running.scan_with_output import judge_by_output
from numstab_core.rules.stored_table import judge_tensors
from numstab_core.service.answers import Answer
from numstab_core.service.requests import (
    FollowUp,
    InputSpec,
    MeasureSensitivity,
    OpenRequest,
    ScanMoreFormats,
    TraceRequest,
    TraceSchemes,
)
from numstab_core.tensors.converting.mix_search import formats_needed

USUAL_FORMATS = ("fp16", "bf16", "fp8_e4m3:channel", "int8:channel", "int4:group64")
CHEAP_VALUES = 200_000_000  # a model of this size is weighed in about a minute of two cores


@dataclass(frozen=True)
class View:
    """What the pages draw."""

    answer: Answer
    variant: str
    run: Run

    @property
    def has_tensors(self) -> bool:
        """Saved results have not, and neither has a model's run."""
        return self.variant in self.answer.files.scanned

    @property
    def whole(self) -> Run:
        """With every format, as it was first judged."""
        return self.answer.runs[self.variant]

    def of(self, variant: str) -> "View":
        """Another of the answer's runs. Two that were scanned here are judged alike, and saved ones as they were."""
        if variant == self.variant:
            return self
        if self.has_tensors and variant in self.answer.files.scanned:
            return view_of(self.answer, variant, list(self.run.verdicts), self.run.thresholds)
        return view_of(self.answer, variant)


def usual_formats(answer: Answer, variant: str) -> list[str]:
    return list(USUAL_FORMATS if variant in answer.files.scanned else answer.runs[variant].verdicts)


def view_of(answer: Answer, variant: str, formats: Sequence[str] = (), thresholds: Thresholds | None = None) -> View:
    """By default with the usual formats, or all that were saved, and with the run's own thresholds."""
    run = answer.runs[variant]
    if presentation(run).rejudged:
        run = only_formats(run, [name for name in formats if name in run.verdicts] or usual_formats(answer, variant))
        if thresholds and thresholds != run.thresholds:
            run = judge_tensors(run, thresholds)
        if answer.sensitivity:
            found = answer.sensitivity.estimates
            run = judge_by_output(run, answer.sensitivity.format_results, found.harms, found.logits, found.evidence)
    return View(answer, variant, run)


def has_torch_model(answer: Answer) -> bool:
    return answer.model is not None and not answer.is_graph


def can_be_weighed(view: View) -> bool:
    return view.has_tensors and has_torch_model(view.answer) and not view.answer.run_error


def is_weighed_unasked(view: View) -> bool:
    request = view.answer.request
    has_inputs = isinstance(request, OpenRequest) and request.inputs != InputSpec()
    return has_inputs or view.whole.coverage.measured <= CHEAP_VALUES


def unscanned(view: View, formats: Sequence[str]) -> FollowUp | None:
    missing = tuple(name for name in formats if name not in view.whole.verdicts)
    return ScanMoreFormats(missing) if missing and view.has_tensors else None


def unweighed(view: View, estimated: Sequence[str] = ()) -> FollowUp | None:
    """The run that would give the view's formats their output's verdict, and `estimated` each tensor's harm."""
    if not can_be_weighed(view):
        return None
    weighed = view.answer.sensitivity
    # Loading the model costs more than a few formats, so the first run covers those that Trade-offs will want.
    wanted = formats_needed([*view.run.verdicts, *estimated], {})
    step = MeasureSensitivity(
        tuple(name for name in wanted if not weighed or name not in weighed.estimated),
        tuple(name for name in view.run.verdicts if not weighed or name not in weighed.format_results),
    )
    return step if step.estimated_formats or step.evaluated_formats else None


def can_be_quantised(view: View) -> bool:
    """As far as is known yet. The examples are no Hugging Face models, so nothing could load them."""
    model = view.answer.model if has_torch_model(view.answer) else None
    return view.has_tensors and model is not None and model.location not in EXAMPLES and not view.answer.quantise_error


def scores_for(answer: Answer, settings: Settings) -> LayerScores | None:
    return next((scores for scores in answer.layer_scores if scores.covers(settings)), None)


def untried_schemes(answer: Answer) -> FollowUp | None:
    is_due = isinstance(answer.request, TraceRequest) and not answer.quantise_error
    return TraceSchemes(USUAL_SCHEMES) if is_due and not answer.runs.keys() >= set(USUAL_SCHEMES) else None
