"""Each way of storing or running a model that was judged, with the figures that people choose between them by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import ScaledFormat, table_format
from numstab_core.results.details import OutputScore, ScanDetails, TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.summaries import FormatSummary, format_summaries
from numstab_core.results.verdicts import Finding, Thresholds, worst_first
from numstab_core.results.vocabulary import Recipe, RunKind, Verdict
from numstab_core.results.wording import decibels_text

NOT_RUN = "not run yet"  # in place of `safe`, while a run of the model could still find otherwise

_ROUNDED_BY_RECIPE = {
    Recipe.CAST: "weights and activations",
    Recipe.AUTOCAST: "most activations, no weights",
    Recipe.LOAD: "as from_pretrained loads it",
}
# A few words for each kind of finding whose own name would not do.
_REASONS = {
    "as_served": "worse in 16 bits",
    "coarse": "too coarse",
    "constant": "a constant",
    "divergence": "output error",
    "exception": "it raises",
    "growth": "fails if larger",
    "headroom": "near overflow",
    "inf": "infinity",
    "nan": "NaN",
    "output": "output error",
    "read_as_logits": "output error",
    "rounded_reference": "unsound reference",
    "rounding": "rounding adds up",
    "slice": "one part suffers",
    "task_measure": "its task suffers",
    "uncertain": "too close to call",
    "uncertain_task": "too close to call",
    "unreached": "not all of it ran",
    "unread": "not all was read",
}
_OF_THE_MEAN = ("divergence", "output", "rounding", "outlier_channels", "massive_activation")  # they explain its size


@dataclass(frozen=True)
class FormatRow:
    """One format, recipe or scheme with its verdict. The chart, the recommendation and the command read these."""

    name: str  # such as "int8:channel", "cast fp16" or "W4A16"
    format: str  # what its verdict is filed under
    rounded: str  # what was rounded, in words
    bits: int  # of a weight
    verdict: str  # a Verdict, or NOT_RUN
    finding: Finding | None  # the worst, if it is not safe
    bytes_before: int  # 0 if the size is not known
    bytes_after: int
    sqnr_db: float  # of the output, or without one, of the worst stored tensor
    output: OutputScore | None = None  # None if the model was not run in it
    recipe: Recipe | None = None  # if the model computed in 16 bits
    is_graph: bool = False
    is_worse_than_its_mean: bool = False  # its verdict is worse than its output's mean error alone would give

    @property
    def is_in_trouble(self) -> bool:
        return self.verdict in (Verdict.RISKY, Verdict.UNSAFE)

    @property
    def needs_a_run(self) -> bool:
        """Whether it is risky only because stored values cannot show what the format does to the output."""
        is_coarse = self.finding is not None and self.finding.kind in ("coarse", "outliers")
        return self.output is None and self.verdict == Verdict.RISKY and is_coarse

    @property
    def reason(self) -> str:
        """Why it is not safe, in a few words."""
        if self.finding is None:
            return ""
        if self.needs_a_run:
            return "only a run can tell"
        if self.is_worse_than_its_mean and self.finding.kind in _OF_THE_MEAN:
            return "worse in places"
        return _REASONS.get(self.finding.kind, self.finding.kind.replace("_", " "))

    @property
    def error(self) -> tuple[str, str]:
        """The name of its measure of error, and the figure. Where words take the figure's place, there is no name."""
        if self.output is None:
            return ("", "all exact") if self.sqnr_db == math.inf else ("lowest SQNR", decibels_text(self.sqnr_db))
        if math.isnan(self.sqnr_db):
            return "", self.output.status.summary
        return ("SQNR", decibels_text(self.sqnr_db)) if self.output.kl is None else ("KL", f"{self.output.kl:.2g}")

    @property
    def error_text(self) -> str:
        return " ".join(self.error).strip()


def format_rows(run: Run) -> list[FormatRow]:
    """The rows of one Run. A comparison and a training run judge no choice of formats, and so have none."""
    if run.kind == RunKind.TRACE:
        return [_trace_row(run)]
    if run.kind in (RunKind.COMPARE, RunKind.TRAINING):
        return []
    outputs = ScanDetails.of(run).outputs if run.kind == RunKind.SCAN else {}
    return [_stored_row(run, summary, outputs.get(summary.format)) for summary in format_summaries(run)]


def rows_of_traces(runs: Mapping[str, Run]) -> list[FormatRow]:
    """A row for each trace of one model, under its key: the 16-bit formats by recipe, and then the schemes."""
    usual_order = [f"{recipe} {format}" for format in MODEL_FORMATS for recipe in Recipe]
    names = dict.fromkeys([*(name for name in usual_order if name in runs), *runs])
    return [replace(_trace_row(runs[name]), name=name) for name in names]


def awaiting_a_run(rows: list[FormatRow]) -> list[FormatRow]:
    """The rows of a checkpoint whose model can be run. None is safe until it has been."""
    return [replace(row, verdict=NOT_RUN) if row.output is None and not row.finding else row for row in rows]


def _worst_finding(run: Run, format: str) -> Finding | None:
    serious = (finding for finding in run.findings if finding.is_serious and finding.format in (None, format))
    return next(iter(worst_first(serious)), None)


def _is_worse_than_its_mean(verdict: str, output: OutputScore, thresholds: Thresholds) -> bool:
    if output.kl is None:
        limits_passed = sum(
            not output.sqnr_db >= limit for limit in (thresholds.risky_sqnr_db, thresholds.unsafe_sqnr_db)
        )
    else:
        limits_passed = sum(not output.kl <= limit for limit in (thresholds.risky_kl, thresholds.unsafe_kl))
    return Verdict(verdict).rank > limits_passed


def _element_words(format_name: str) -> str:
    """What one value of a format is, such as "4-bit integer"."""
    format = table_format(format_name.replace(":token", ":channel"))
    is_whole = isinstance(format, ScaledFormat) and is_integer(format.element)
    return f"{format.bits}-bit {'integer' if is_whole else 'float'}"


def _stored_row(run: Run, summary: FormatSummary, output: OutputScore | None) -> FormatRow:
    bits = table_format(summary.format).bits
    computes_in_it = output is not None and summary.format in MODEL_FORMATS
    if computes_in_it:
        rounded = _ROUNDED_BY_RECIPE[Recipe.CAST]
    elif output:
        rounded = f"{_element_words(summary.format)} weights only"
    else:
        rounded = "all stored values" if bits >= 16 else f"{_element_words(summary.format)} matrices"
    return FormatRow(
        name=summary.format,
        format=summary.format,
        rounded=rounded,
        bits=bits,
        verdict=summary.verdict,
        finding=_worst_finding(run, summary.format),
        bytes_before=summary.bytes_before,
        bytes_after=summary.bytes_after,
        sqnr_db=output.sqnr_db if output else summary.min_sqnr_db,
        output=output,
        recipe=Recipe.CAST if computes_in_it else None,
        is_worse_than_its_mean=output is not None and _is_worse_than_its_mean(summary.verdict, output, run.thresholds),
    )


def _rounded_in_trace(details: TraceDetails, format: str) -> str:
    scheme = details.scheme
    if scheme is None and format not in MODEL_FORMATS:
        return "the factors of each product"
    if scheme is None and details.onnx:
        return "as the file has it" if details.recipe is Recipe.LOAD else "every node and constant"
    if scheme is None:
        return _ROUNDED_BY_RECIPE[details.recipe]
    others = [part for part, name in (("activations", scheme.activations), ("KV cache", scheme.kv_cache)) if name]
    weights = f"{_element_words(scheme.weights)} weights"
    return " and ".join([weights, *others]) if others else f"{weights} only"


def _trace_row(run: Run) -> FormatRow:
    details = TraceDetails.of(run)
    (format,) = run.verdicts
    scheme = details.scheme
    recipe = details.recipe if scheme is None and format in MODEL_FORMATS else None
    title = scheme.title if scheme else format
    return FormatRow(
        name=f"{recipe} {format}" if recipe else title,
        format=format,
        rounded=_rounded_in_trace(details, format),
        bits=table_format(scheme.weights if scheme else format).bits,
        verdict=run.verdict,
        finding=_worst_finding(run, format),
        bytes_before=details.size.before if details.size else 0,
        bytes_after=details.size.after if details.size else 0,
        sqnr_db=details.output.sqnr_db,
        output=details.output,
        recipe=recipe,
        is_graph=details.onnx,
        is_worse_than_its_mean=_is_worse_than_its_mean(run.verdict, details.output, run.thresholds),
    )
