"""A model's output figures in words, each mean with its standard error."""

import math
from collections.abc import Mapping

import pandas as pd

from numstab_core.base.phrases import counted, listed
from numstab_core.results.details import DataDetails, OutputScore, TraceDetails
from numstab_core.results.outcome import PERPLEXITY, WORST_ERROR
from numstab_core.results.wording import sqnr_text

# A label, and the format of the value and of its error.
_METRICS = {
    "changed_whole_numbers": ("changed integer outputs", ".1%"),
    "changed_labels": ("changed labels", ".1%"),
    "changed_spans": ("changed spans", ".1%"),
    "cosine": ("cosine", ".6f"),
    "lowest_cosine": ("lowest cosine", ".6f"),
    "changed_neighbours": ("changed nearest neighbours", ".1%"),
    "rank_agreement": ("rank agreement", ".1%"),
    "new_ties": ("new ties", ".1%"),
    "word_error": ("word error", ".1%"),
    "boxes": ("boxes", ",.0f"),
    "box_iou": ("IoU of matched boxes", ".3f"),
    "lost_boxes": ("lost boxes", ".1%"),
    "new_boxes": ("new boxes", ".1%"),
    WORST_ERROR: ("error on the worst input", ".2%"),
    "metric": ("your metric", ".4g"),
}


def _with_error(value: float, error: float | None, spec: str, error_spec: str = "") -> str:
    """An error too small to show is left out."""
    shown = format(error or 0, error_spec or spec)
    return f"{value:{spec}}" + (f" ± {shown}" if shown.strip("0.%") else "")


def score_text(output: OutputScore, errors: Mapping[str, float]) -> str:
    if math.isnan(output.sqnr_db):
        return output.status.summary
    sqnr = sqnr_text(output.sqnr_db)
    if math.isfinite(output.sqnr_db):
        sqnr = f"SQNR {_with_error(output.sqnr_db, errors.get('sqnr_db'), '.1f')} dB"
    if output.kl is None or output.top1 is None:
        return sqnr
    kl, top1 = (
        _with_error(output.kl, errors.get("kl"), ".2g", ".1g"),
        _with_error(output.top1, errors.get("top1"), ".1%"),
    )
    return f"KL {kl}, top-1 {top1} of {counted(output.tokens or 0, 'prediction')}, {sqnr}"


def _task_figures(details: TraceDetails) -> list[str]:
    output, errors = details.output, details.data.errors if details.data else {}
    metrics = output.metrics
    found = [
        f"{label} {_with_error(metrics[name], errors.get(name), spec)}"
        for name, (label, spec) in _METRICS.items()
        if name in metrics
    ]
    if (distinct := metrics.get("distinct_scores", 0)) < (before := metrics.get("reference_distinct_scores", 0)):
        found.append(f"{before:,.0f} different scores become {distinct:,.0f}")
    if sides := output.perplexity:
        after = _with_error(sides.candidate, errors.get(PERPLEXITY), ",.2f")
        found.append(f"perplexity {sides.reference:,.2f} becomes {after}")
    if output.kl_p99 is not None:
        found.append(f"99th percentile of KL {output.kl_p99:.2g}")
    if "greedy_parts_at" in metrics:
        found.append(f"greedy text diverges at token {metrics['greedy_parts_at']:.0f}")
    elif "greedy_tokens" in metrics:
        found.append(f"greedy text the same for {counted(int(metrics['greedy_tokens']), 'token')}")
    return found


def task_sentences(details: TraceDetails) -> list[str]:
    if (data := details.data) and data.failed and data.batches > 1:
        return [f"It fails on {data.failed:,} of {data.batches:,} inputs."]
    return [f"At its task: {'; '.join(found)}."] if (found := _task_figures(details)) else []


def doubts(details: TraceDetails) -> list[str]:
    thin = details.data.thin if details.data else []
    return [f"The data is thin for this verdict: {'; '.join(thin)}."] if thin else []


def input_sentences(details: TraceDetails) -> list[str]:
    """For the command and the report. The page has tables for these."""
    if (data := details.data) is None:
        return []
    traced = [
        f"Traced on input {batch.number:,}" + (f": {batch.label}" if batch.label else ".")
        for batch in data.blamed
        if data.batches > 1
    ]
    return traced + [
        f"Moved most, by a KL of {token.kl:.2g}: after {token.context!r}, the first choice "
        + (
            f"stays {token.reference!r}."
            if token.reference == token.candidate
            else f"{token.reference!r} becomes {token.candidate!r}."
        )
        for token in data.moved[:1]
    ]


def moved_table(data: DataDetails) -> pd.DataFrame:
    """Texts are quoted, so that spaces and line ends show."""
    rows = pd.DataFrame(token.as_dict() for token in data.moved).rename(columns={"batch": "input"})
    return rows.assign(**{column: rows[column].map(repr) for column in ("context", "reference", "candidate")})


def scheme_sentences(details: TraceDetails) -> list[str]:
    if not details.scheme or len(shares := details.scheme.shares) < 2:
        return []
    parts = (f"{share:.1%} to the {name.replace('kv_', 'KV ')}" for name, share in shares.items())
    return [f"By estimate, the error is due {listed(parts)}."]
