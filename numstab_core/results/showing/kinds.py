"""What each kind of Run shows, declared once for the pages, the report, the command and JSON."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean
from typing import Any

import pandas as pd

from numstab_core.base.phrases import counted, listed
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.details import CompareDetails, SamplerGap, ScanDetails, TraceDetails, TrainingDetails
from numstab_core.results.run import Coverage, Run
from numstab_core.results.showing import figures
from numstab_core.results.showing.shown_measures import MEASURES, Measure
from numstab_core.results.showing.summaries import (
    format_summaries,
    ranked_ops,
    shown_verdicts,
    worst_rows,
)
from numstab_core.results.table import has_steps
from numstab_core.results.verdicts import worst_first, worst_verdict
from numstab_core.results.vocabulary import Recipe, Role, RunKind, Status, Verdict
from numstab_core.results.wording import module_text


class ExtraChart(Enum):
    """A chart that only some kinds have. charts/report.py draws them."""

    CURVES = auto()
    RANGES = auto()
    POSITIONS = auto()
    DIFFUSION = auto()
    PEAKS = auto()
    SHARES = auto()


def _worst_tensors(table: pd.DataFrame) -> pd.DataFrame:
    """Return the main columns of a table, with its worst rows first."""
    columns = ["format", "verdict", "sqnr_db", "excess_bits", "headroom_bits", "overflow", "underflow", "nan"]
    worst = worst_rows(table, MEASURES["excess_bits"])
    labels = ["name", "step"] if has_steps(table) else ["name"]
    return worst.assign(verdict=shown_verdicts(worst))[labels + columns]


def _worst_pairs(table: pd.DataFrame) -> pd.DataFrame:
    """By their share of the output's error where that is known, and else by their own error."""
    columns = ["name", "verdict", "sqnr_db", "cosine", "max_abs_error", "max_ulp_error"]
    if table["share"].notna().any():
        return table.sort_values("share", ascending=False, kind="stable")[[*columns[:2], "share", *columns[2:-1]]]
    return worst_rows(table, MEASURES["sqnr_db"])[columns]


def _worst_ops(table: pd.DataFrame) -> pd.DataFrame:
    """A trace's ops by their share of the error. Under a scheme, that is split between weights and inputs."""
    ranked = ranked_ops(table)
    figures = ["weights_share", "inputs_share"] if "weights_share" in ranked else ["line", "peak", "bits_in", "bits"]
    return ranked[["name", "share", "share_basis", *figures]]


@dataclass(frozen=True)
class Presentation:
    """How one kind of Run is put before people and programs. Views ask `presentation(run)`, never `run.kind`."""

    headline: Callable[[Run], str]  # the verdicts as one sentence
    json_rows: Callable[[Run], dict[str, Any]]  # the table, as its JSON has it
    worst: Callable[[pd.DataFrame], pd.DataFrame] = _worst_tensors  # the table in brief, worst first
    measure: Measure | None = None  # that its charts open on, where that does not depend on the values
    charts: tuple[ExtraChart, ...] = ()
    remarks: Callable[[Run], list[str]] = lambda run: []  # advice that is no finding
    unmatched: Callable[[Run], list[str]] = lambda run: []
    page: str | None = None  # that shows it in full, if the home page does not
    title: str = "{source}"  # in a list of what is open
    rejudged: bool = False  # whether other formats and thresholds can be chosen afterwards


def _records(key: str, columns: str) -> Callable[[Run], dict[str, Any]]:
    """Make a `json_rows` that lists these columns of every row under `key`."""
    return lambda run: {key: run.table[columns.split()].to_dict("records")}


def _scan_json(run: Run) -> dict[str, Any]:
    """Give a scan's rows as JSON: a summary of each format, and each tensor once, with its formats inside."""
    per_tensor = """name step shape dtype op_type role count nan inf zeros min max mean std bytes_before first_exponent
        exponents""".split()
    per_format = """verdict sqnr_db expected_db max_abs_error max_rel_error overflow underflow bits bits_lost
        excess_bits headroom_bits exempt bytes_after lost_updates lost_moments""".split()
    tensors: dict[Any, dict[str, Any]] = {}
    for row in run.table.to_dict("records"):
        tensor = tensors.setdefault((row["step"], row["name"]), {key: row[key] for key in per_tensor} | {"formats": {}})
        tensor["formats"][row["format"]] = {key: row[key] for key in per_format}
    formats = {summary.format: vars(summary) for summary in format_summaries(run)}
    return {"formats": formats, "tensors": list(tensors.values())}


def _verdicts_text(verdicts: Mapping[str, str]) -> str:
    """Group formats by verdict, the worst first, as in "unsafe in fp8_e4m3; safe in fp16 and bf16"."""
    groups = {
        verdict: [format for format, its_verdict in verdicts.items() if its_verdict == verdict]
        for verdict in reversed(Verdict)
    }
    return "; ".join(f"{verdict} in {listed(formats)}" for verdict, formats in groups.items() if formats)


def _tensors_headline(run: Run) -> str:
    is_weight = run.table["role"].isin([Role.WEIGHT, Role.BUFFER])
    text = f"The {'weights' if is_weight.all() else 'tensors'} are {_verdicts_text(run.verdicts)}."
    if is_weight.all() or not is_weight.any():
        return text
    # In a training checkpoint it is mostly the optimizer's state that does not fit.
    weights = run.table.loc[is_weight, ["format", "verdict"]].drop_duplicates().groupby("format", sort=False)
    weight_verdicts = {str(format): worst_verdict(rows["verdict"]) for format, rows in weights}
    if weight_verdicts == run.verdicts:
        return text
    all_safe = worst_verdict(weight_verdicts.values()) is Verdict.SAFE
    return f"{text} The weights alone are {'safe in all' if all_safe else _verdicts_text(weight_verdicts)}."


def _scan_headline(run: Run) -> str:
    outputs = ScanDetails.of(run).outputs
    if not outputs:
        return _tensors_headline(run)
    by_output = {format: verdict for format, verdict in run.verdicts.items() if format in outputs}
    by_weights = {format: verdict for format, verdict in run.verdicts.items() if format not in outputs}
    text = f"The model is {_verdicts_text(by_output)}."
    if by_weights:
        text += f" Its weights are {_verdicts_text(by_weights)}."
    return text


_MADE_UP = ", on made-up inputs"
_OF_ROUNDING = ("rounding", "quantisation")


def _compare_headline(run: Run) -> str:
    """Sum up a comparison, with the worst thing first."""
    details = CompareDetails.of(run)
    serious = [finding for finding in worst_first(run.findings) if finding.is_serious and finding.kind != "unread"]
    worst = serious[0] if serious else None
    divergence = f"They first diverge at {module_text(details.first_divergence)}." if details.first_divergence else ""
    if details.output:
        inputs = _MADE_UP if details.made_up else ""
        cause = divergence
        is_finite = details.output.status == Status.SCORED
        if is_finite and not divergence and all(finding.kind in _OF_ROUNDING for finding in serious):
            cause = "Only rounding sets them apart."
        return f"The candidate is {run.verdict}{inputs}. {cause}".strip()
    if worst is None:
        return "All that was compared agrees to within rounding."
    if divergence and worst.kind in ("mismatch", "divergence", "output"):
        return divergence
    by_kind = {
        "nan": f"Both hold NaN, first in {worst.name}.",
        "inf": f"Both are infinite, first in {worst.name}.",
        "output": f"No tensor adds error by itself, but {worst.name} is too far off.",
    }
    return f"{by_kind.get(worst.kind, worst.message)} {divergence}".strip()


def _compare_remarks(run: Run) -> list[str]:
    output = CompareDetails.of(run).output
    if output is None:
        return []
    sides = output.perplexity
    perplexity = f" Perplexity {sides.reference:.4g} becomes {sides.candidate:.4g}." if sides else ""
    gap = CompareDetails.of(run).sampler_gap
    remarks = [f"Output: {figures.score_text(output, {})}.{perplexity}"]
    return [*remarks, _sampler_text(gap, listed(run.verdicts))] if gap else remarks


def _sampler_text(gap: SamplerGap, format: str) -> str:
    lead = f"Sampler against trainer, both in {format}:"
    if not gap.mean:
        return f"{lead} they give the same log-probabilities on this CPU."
    modules = listed(f"{module} ({share:.0%})" for module, share in gap.modules.items())
    text = (
        f"{lead} a sampled token's log-probability differs by {gap.mean:.2g} on average, and by up to "
        f"{gap.largest:.2g}, with a KL of {gap.kl:.2g}."
    )
    return f"{text} They part in {modules}." if modules else text


def _trace_headline(run: Run) -> str:
    details = TraceDetails.of(run)
    formats = listed(run.verdicts)
    recipe = ""
    if details.onnx and formats in MODEL_FORMATS:
        recipe = ", as the file has it" if details.recipe is Recipe.LOAD else " after a plain cast"
    elif formats in MODEL_FORMATS:
        recipe = f" under {details.recipe}"
    inputs = _MADE_UP if details.data and details.data.made_up else ""
    title = details.scheme.title if details.scheme else formats
    return f"The model is {run.verdict} in {title}{recipe}{inputs}."


def output_text(run: Run) -> str:
    """Say how a trace's output compares with the reference's."""
    details = TraceDetails.of(run)
    return figures.score_text(details.output, details.data.errors if details.data else {})


def _trace_remarks(run: Run) -> list[str]:
    details = TraceDetails.of(run)
    scales = [details.loss_scale.advice] if details.loss_scale else []
    return [
        *figures.scheme_sentences(details),
        *figures.task_sentences(details),
        *figures.diffusion_sentences(details.diffusion),
        *figures.doubts(details),
        *figures.input_sentences(details),
        *scales,
    ]


def _history_headline(run: Run) -> str:
    failures = [finding for finding in run.findings if finding.kind in ("nan", "inf")]
    if failures:
        failure = min(failures, key=lambda finding: finding.step or 0)
        return f"{failure.name} stops being finite at step {failure.step:,}, in {failure.op}."
    return _tensors_headline(run)


_STEPS_IN_A_MEAN = 8  # of the loss. Fewer are too noisy to say whether it has fallen.


def _training_headline(run: Run) -> str:
    details = TrainingDetails.of(run)
    failure = next((finding for finding in run.findings if finding.kind == "non_finite"), None)
    if failure:
        breaks = f"The run breaks at step {failure.step:,}"
        where = " of ".join(part for part in (failure.op, module_text(failure.module, "")) if part)
        if not failure.op and details.curves.fault[details.curves.step.index(failure.step or 0)] == "loss":
            where = "the loss"
        return f"{breaks}, in {where}." if where else f"{breaks}."
    if not details.curves.step:
        return "The run has not finished a step yet."
    worst = next((finding for finding in run.findings if finding.is_serious), None)
    if worst:
        where = f" in {worst.format}" if worst.format else ""
        return f"The run is {worst.severity}{where}: {_TROUBLES.get(worst.kind, worst.kind.replace('_', ' '))}."
    text = f"Nothing goes wrong up to step {details.curves.step[-1]:,}."
    losses = [loss for loss in details.curves.loss or () if math.isfinite(loss)]
    part = len(losses) // 4
    if part >= _STEPS_IN_A_MEAN:
        early, late = fmean(losses[:_STEPS_IN_A_MEAN]), fmean(losses[-part:])
        if late > early - abs(early) / 50:
            return f"No check fails, but the loss has not fallen: it goes from {early:.3g} to {late:.3g}."
    safe = [way.name for way in details.precisions if way.verdict == Verdict.SAFE]
    return f"{text} It can train in {listed(safe)}." if safe else text


# The words for those kinds of a training run's findings whose names do not say what is wrong.
_TROUBLES = {
    "no_gradient": "gradients do not arrive",
    "underflow": "gradients underflow",
    "gradient_size": "gradients reach the optimizer at the wrong size",
    "not_updated": "the optimizer does not move the weights",
    "stale_weights": "the forward pass does not see the updates",
    "dead_loss": "the loss is dead",
    "unread": "part of it was not measured",
}


# The columns that each kind's JSON has.
_ALONG_STEPS = """step name op_type role format verdict count nan inf zeros min max mean std overflow underflow sqnr_db
    excess_bits headroom_bits"""
_AGAINST_REFERENCE = """name op_type role shape dtype verdict nan inf overflow underflow mismatched sqnr_db bits
    bits_lost excess_bits"""
_PAIR = f"{_AGAINST_REFERENCE} format reference max_abs_error max_rel_error max_ulp_error cosine"
_OP = f"""{_AGAINST_REFERENCE} module op line peak headroom_bits bits_in bits_dropped share share_basis
    weights_share inputs_share"""

_PRESENTATIONS: dict[str, Presentation] = {
    RunKind.SCAN: Presentation(_scan_headline, _scan_json, rejudged=True),
    RunKind.COMPARE: Presentation(
        _compare_headline,
        _records("tensors", f"{_PAIR} share"),
        unmatched=lambda run: [f"{entry.name}: {entry.reason}" for entry in CompareDetails.of(run).unmatched],
        remarks=_compare_remarks,
        worst=_worst_pairs,
        measure=MEASURES["sqnr_db"],
        page="Compare",
    ),
    RunKind.TRACE: Presentation(
        _trace_headline,
        _records("ops", _OP),
        worst=_worst_ops,
        measure=MEASURES["share"],
        charts=(ExtraChart.POSITIONS, ExtraChart.DIFFUSION, ExtraChart.PEAKS, ExtraChart.SHARES),
        remarks=_trace_remarks,
        page="Model_run",
        title="Run of {source}",
    ),
    RunKind.TRACKER: Presentation(_tensors_headline, _records("tensors", f"{_PAIR} step seconds metadata")),
    RunKind.HISTORY: Presentation(
        _history_headline,
        _records("tensors", f"{_ALONG_STEPS} op seconds"),
        charts=(ExtraChart.RANGES,),
        page="Tensor_history",
    ),
    RunKind.TRAINING: Presentation(
        _training_headline,
        _records("tensors", f"{_ALONG_STEPS} rank lost_updates lost_moments"),
        measure=MEASURES["headroom_bits"],
        charts=(ExtraChart.CURVES,),
        page="Training",
    ),
}


def presentation(run: Run) -> Presentation:
    return _PRESENTATIONS[run.kind]


def coverage_text(coverage: Coverage) -> str:
    """Say how much could not be measured, or return "" if everything was."""
    if coverage.complete:
        return ""
    share = coverage.measured / coverage.values
    if share > 0.99:
        return f"{counted(coverage.values - coverage.measured, 'value')} could not be measured."
    if share < 0.01:
        return "Under 1% of the values could be measured."
    return f"Only {share:.0%} of the values could be measured."


def headline(run: Run) -> str:
    """The verdicts as one sentence, such as "The weights are unsafe in fp8_e4m3; safe in fp16 and bf16"."""
    return f"{presentation(run).headline(run)} {coverage_text(run.coverage)}".strip()
