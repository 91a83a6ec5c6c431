"""A finished result, with the request that made it."""

import secrets
from dataclasses import dataclass, field

from numstab_core.analyses.gradcheck.gradient_report import GradientReport
from numstab_core.analyses.plan.saved_plan import Measured, Plan
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import Budget, Settings
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.analyses.stability.stability_report import StabilityReport
from numstab_core.files.sources.file_versions import Stamps
from numstab_core.results.run import Run
from numstab_core.rules.running.scan_with_output import FormatResult
from numstab_core.service.requests import Request, SourceSpec, Upload, uploads_in
from numstab_core.tensors.converting.tradeoffs import Sensitivity


def new_token() -> str:
    """Whoever knows a token may see what it names, so it cannot be guessed."""
    return secrets.token_hex(12)


@dataclass(frozen=True)
class SourceFiles:
    """What an answer was read from."""

    stamps: Stamps = ()
    scanned: tuple[str, ...] = ()  # the runs that were measured here, so that their tensors can be read again
    opened_as: str = ""  # how several files were put together
    joinable: bool = False  # they could be the steps of one run
    recording: str = ""  # the path of one that may still grow


@dataclass(frozen=True)
class SensitivityResults:
    """What running a checkpoint's model has shown."""

    estimates: Sensitivity
    format_results: dict[str, FormatResult]

    @property
    def estimated(self) -> set[str]:
        return set(next(iter(self.estimates.harms.values())))


@dataclass(frozen=True)
class ConvertedCheckpoint:
    variant: str
    mix: dict[str, str]
    file: Upload
    notes: tuple[str, ...]


@dataclass(frozen=True)
class QuantisedModel:
    """A quantised model that was written and measured."""

    settings: Settings
    budget: Budget
    result: Quantisation
    file: Upload | None  # only the latest is kept


@dataclass(frozen=True)
class WrittenOnnxFix:
    """One of a graph's fixes as a file, with what running that file showed."""

    fix_index: int  # its place in the plan
    file: Upload
    verdict: str
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Answer:
    """It has runs, a plan or one of the two reports, as its request says. Pages only ever draw one of these."""

    request: Request
    subject: str  # as headings name it
    token: str = ""  # its address, once it is kept
    model: SourceSpec | None = None  # if there is one that can be run
    files: SourceFiles = SourceFiles()
    runs: dict[str, Run] = field(default_factory=dict)  # by recipe and format, or by file; the worst first
    plan: Plan | None = None
    stability: StabilityReport | None = None
    gradients: GradientReport | None = None
    # What follow-ups add to an opened checkpoint.
    sensitivity: SensitivityResults | None = None
    run_error: str = ""  # why its model could not be weighed
    measured_mixes: tuple[tuple[dict[str, str], Measured], ...] = ()  # mixes
    converted: ConvertedCheckpoint | None = None
    layer_scores: tuple[LayerScores, ...] = ()
    quantised_models: tuple[QuantisedModel, ...] = ()
    quantise_error: str = ""  # why its layers could not be scored, or traced under a scheme
    parameter_count: int = 0  # of a model that was run
    is_graph: bool = False  # said of its model, which can then be traced and fixed, but not weighed or quantised
    written_fix: WrittenOnnxFix | None = None

    @property
    def uploads(self) -> list[Upload]:
        files = (each.file for each in (self.converted, self.written_fix, *self.quantised_models) if each and each.file)
        return [*uploads_in(self.request), *files]
