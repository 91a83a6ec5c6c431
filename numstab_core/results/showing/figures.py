"""A model's output figures in words, each mean with its standard error."""

import math
import shlex
from collections.abc import Mapping

import pandas as pd

from numstab_core.base.phrases import counted, listed
from numstab_core.results.details import DataDetails, DiffusionDetails, OutputScore, TraceDetails
from numstab_core.results.outputs.outcome import DRIFT, LOWEST_LATENT_SQNR, LOWEST_PSNR, LOWEST_REGION_PSNR, PERPLEXITY
from numstab_core.results.wording import decibels_text, sqnr_text

# A label, and the format of the value and of its error.
_METRICS = {
    "changed_whole_numbers": ("changed integer outputs", ".1%"),
    "changed_decisions": ("flipped decisions", ".1%"),
    "changed_labels": ("changed labels", ".1%"),
    "changed_best_texts": ("changed matches from picture to text", ".1%"),
    "changed_best_pictures": ("changed matches from text to picture", ".1%"),
    "lowest_image_cosine": ("lowest cosine of image_embeds", ".6f"),
    "lowest_text_cosine": ("lowest cosine of text_embeds", ".6f"),
    "logits_per_image_kl": ("KL of logits_per_image", ".2g"),
    "logits_per_text_kl": ("KL of logits_per_text", ".2g"),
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
    DRIFT: ("drift of the sampled picture", ".1%"),
    "metric": ("your metric", ".4g"),
}


def _with_error(value: float, error: float | None, spec: str, error_spec: str = "") -> str:
    """Format a value ± its standard error. An error that would show as zero is left out."""
    error_text = format(error or 0, error_spec or spec)
    if not error_text.strip("0.%"):
        return format(value, spec)
    return f"{value:{spec}} ± {error_text}"


def score_text(output: OutputScore, errors: Mapping[str, float]) -> str:
    """Describe an output's KL, top-1 agreement and SQNR, as far as it has them. `errors` are standard errors."""
    if math.isnan(output.sqnr_db):
        return output.status.summary
    sqnr = sqnr_text(output.sqnr_db)
    if math.isfinite(output.sqnr_db):
        sqnr = f"SQNR {_with_error(output.sqnr_db, errors.get('sqnr_db'), '.1f')} dB"
    if LOWEST_PSNR in output.metrics:
        names = LOWEST_PSNR, LOWEST_REGION_PSNR, LOWEST_LATENT_SQNR
        psnr, region, latents = (decibels_text(output.metrics[name]) for name in names)
        return f"{sqnr}. The lowest PSNR is {psnr} in a picture and {region} in a region (latents: {latents})"
    if output.kl is None or output.top1 is None:
        return sqnr
    kl = _with_error(output.kl, errors.get("kl"), ".2g", error_spec=".1g")
    top1 = _with_error(output.top1, errors.get("top1"), ".1%")
    return f"KL {kl}, top-1 {top1} of {counted(output.tokens or 0, 'prediction')}, {sqnr}"


def _task_figures(details: TraceDetails) -> list[str]:
    """Describe each of the task's own measures in a few words."""
    output = details.output
    errors = details.data.errors if details.data else {}
    metrics = output.metrics
    phrases = [
        f"{label} {_with_error(metrics[name], errors.get(name), spec)}"
        for name, (label, spec) in _METRICS.items()
        if name in metrics
    ]
    scores_before = metrics.get("reference_distinct_scores", 0)
    scores_after = metrics.get("distinct_scores", 0)
    if scores_after < scores_before:
        phrases.append(f"{scores_before:,.0f} different scores become {scores_after:,.0f}")
    if output.perplexity:
        after = _with_error(output.perplexity.candidate, errors.get(PERPLEXITY), ",.2f")
        phrases.append(f"perplexity {output.perplexity.reference:,.2f} becomes {after}")
    if output.kl_p99 is not None:
        phrases.append(f"99th percentile of KL {output.kl_p99:.2g}")
    if "greedy_parts_at" in metrics:
        phrases.append(f"greedy text diverges at token {metrics['greedy_parts_at']:.0f}")
    elif "greedy_tokens" in metrics:
        phrases.append(f"greedy text the same for {counted(int(metrics['greedy_tokens']), 'token')}")
    return phrases


def task_sentences(details: TraceDetails) -> list[str]:
    """Say how the model does at its task, if anything is known of that."""
    data = details.data
    if data and data.failed and data.batches > 1:
        return [f"It fails on {data.failed:,} of {data.batches:,} inputs."]
    phrases = _task_figures(details)
    return [f"At its task: {'; '.join(phrases)}."] if phrases else []


def diffusion_sentences(details: DiffusionDetails | None) -> list[str]:
    """Say at which timesteps a denoiser fails, if not at all of them, and whether a config has `force_upcast`."""
    if details is None:
        return []
    sentences = []
    timesteps = sorted({round(step.timestep) for step in details.steps}, reverse=True)
    failing = sorted({round(step.timestep) for step in details.steps if math.isnan(step.sqnr_db)}, reverse=True)
    if len(failing) == 1:
        sentences.append(f"The denoiser fails only at timestep {failing[0]:,}.")
    elif failing and failing != timesteps:
        sentences.append(f"The denoiser fails at {len(failing):,} timesteps, from {failing[0]:,} to {failing[-1]:,}.")
    if details.force_upcast:
        sentences.append(
            "The VAE's config has force_upcast, so SDXL's pipelines would run it in fp32. Other pipelines ignore that, "
            "as this run did."
        )
    return sentences


def doubts(details: TraceDetails) -> list[str]:
    """Say that there was too little data to be sure of the verdict, if that is so."""
    thin = details.data.thin if details.data else []
    return [f"The data is thin for this verdict: {'; '.join(thin)}."] if thin else []


def input_sentences(details: TraceDetails) -> list[str]:
    """Say which inputs were traced, and which prediction moved most. The page has tables for these instead."""
    data = details.data
    if data is None:
        return []
    sentences = []
    if data.batches > 1:
        for batch in data.blamed:
            traced = f"Traced on input {batch.number:,}"
            sentences.append(f"{traced}: {batch.label}" if batch.label else f"{traced}.")
    if data.moved:
        token = data.moved[0]
        change = f"{token.reference!r} becomes {token.candidate!r}"
        if token.reference == token.candidate:
            change = f"stays {token.reference!r}"
        sentences.append(f"Moved most, by a KL of {token.kl:.2g}: after {token.context!r}, the first choice {change}.")
    return sentences


def moved_table(data: DataDetails) -> pd.DataFrame:
    """Tabulate the predictions that moved most. Texts are quoted, so that spaces and line ends show."""
    rows = pd.DataFrame(token.as_dict() for token in data.moved).rename(columns={"batch": "input"})
    return rows.assign(**{column: rows[column].map(repr) for column in ("context", "reference", "candidate")})


def layers_to_keep(details: TraceDetails) -> tuple[str, str] | None:
    """Say how many layers must stay out of a scheme, and give the options that keep them out."""
    scheme = details.scheme
    if scheme is None or not scheme.layers_to_keep:
        return None
    count = counted(len(scheme.layers_to_keep), "layer")
    which = " these, which are also the names for onnxruntime's nodes_to_exclude" if details.onnx else ""
    sentence = (
        f"The output holds on the traced inputs with {count} kept out of {scheme.title}. "
        f"To check all inputs, add{which}:"
    )
    return sentence, " ".join(f"--keep {shlex.quote(name)}" for name in scheme.layers_to_keep)


def scheme_sentences(details: TraceDetails) -> list[str]:
    """Say how a quantised run's error splits between weights, activations and the KV cache."""
    shares = details.scheme.shares if details.scheme else {}
    if len(shares) < 2:
        return []
    parts = (f"{share:.1%} to the {name.replace('kv_', 'KV ')}" for name, share in shares.items())
    return [f"By estimate, the error is due {listed(parts)}."]
