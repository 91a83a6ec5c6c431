"""A finished result, with the request that made it."""

import secrets
from dataclasses import dataclass, field

from numstab_core.analyses.gradcheck.gradient_report import GradientReport
from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.analyses.stability.stability_report import StabilityReport
from numstab_core.files.sources.file_versions import FileVersions
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.results.run import Run
from numstab_core.rules.running.scan_with_output import FormatResult
from numstab_core.service.requests import Request, SourceSpec, Upload, uploads_in
from numstab_core.tensors.converting.tradeoffs import Sensitivity


def new_token() -> str:
    """Make a random id. It cannot be guessed, since whoever knows a token may see what it names."""
    return secrets.token_hex(12)


@dataclass(frozen=True)
class SourceFiles:
    """The files that an answer was read from, and how they were opened."""

    stamps: FileVersions = ()  # their versions at that time
    scanned: tuple[str, ...] = ()  # the runs that were measured here, so that their tensors can be read again
    opened_as: str = ""  # how several files were put together
    joinable: bool = False  # they could be the steps of one run
    recording: str = ""  # the path of a training recording that may still grow


@dataclass(frozen=True)
class SensitivityResults:
    """What running a checkpoint's model has shown: the effect of each tensor, and of each format, on its output."""

    estimates: Sensitivity  # the harm of rounding each tensor alone
    format_results: dict[str, FormatResult]  # measured, with the whole model in that format

    @property
    def estimated_formats(self) -> set[str]:
        return set(next(iter(self.estimates.harms.values())))


@dataclass(frozen=True)
class ConvertedCheckpoint:
    """A checkpoint that was written in a mix of formats, ready to download."""

    variant: str  # the key of its source among the answer's runs
    mix: dict[str, str]  # a format for each tensor
    file: Upload
    notes: tuple[str, ...]


@dataclass(frozen=True)
class QuantisedModel:
    """A quantised model that was written and measured."""

    settings: QuantizeSettings
    budget: Budget
    result: Quantisation
    file: Upload | None  # only the latest is kept


@dataclass(frozen=True)
class WrittenFix:
    """One of a plan's fixes as a model to download, with what running that showed."""

    fix_index: int  # among the plan's fixes
    file: Upload
    verdict: str
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Answer:
    """The finished result of one request. A worker makes it, the Store keeps it, and every page draws from one.

    It has runs, a plan or one of the two reports, as its request says. A follow-up gives a copy with more filled in.
    A new field also needs a place in serving/schema, or it is not kept.
    """

    request: Request
    subject: str  # as headings name it
    token: str = ""  # its address, once it is kept
    model: SourceSpec | None = None  # if there is one that can be run
    is_graph: bool = False  # that model is ONNX
    draws: bool = False  # it is one of diffusers', which takes long to run, however few its weights are
    parameter_count: int = 0  # of a model that was traced
    files: SourceFiles = SourceFiles()
    runs: dict[str, Run] = field(default_factory=dict)  # by recipe and format, or by file; the worst first
    plan: Plan | None = None
    stability: StabilityReport | None = None
    gradients: GradientReport | None = None
    # What follow-ups add.
    sensitivity: SensitivityResults | None = None
    run_error: str = ""  # why its model could not be run
    measured_mixes: tuple[tuple[dict[str, str], OutputFigures], ...] = ()  # each mix, with its figures
    converted: ConvertedCheckpoint | None = None
    layer_scores: tuple[LayerScores, ...] = ()
    quantised_models: tuple[QuantisedModel, ...] = ()
    quantise_error: str = ""  # why its layers could not be scored, or traced under a scheme
    written_fix: WrittenFix | None = None

    @property
    def uploads(self) -> list[Upload]:
        """The files that must stay on the server while it is open: the user's, and those written for download."""
        uploads = list(uploads_in(self.request))
        for written in (self.converted, self.written_fix, *self.quantised_models):
            if written and written.file:
                uploads.append(written.file)
        return uploads
