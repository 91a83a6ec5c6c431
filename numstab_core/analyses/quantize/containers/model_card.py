"""The README of a quantised folder: what was done, and what was measured."""

import re
from collections import Counter
from pathlib import Path

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantisation import Quantisation, size_sentence
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.engine.quantising.schemes import activations_name
from numstab_core.results.wording import decibels_text

_CARD = "README.md"
_ORIGINAL_CARD = "README.original.md"


def write_card(
    folder: Path, label: str, result: Quantisation, settings: QuantizeSettings, budget: Budget, dtype: str
) -> None:
    """Write the folder's README. The original's stays beside it, since it may hold the licence."""
    if (folder / _CARD).is_file():
        (folder / _CARD).replace(folder / _ORIGINAL_CARD)
    score = result.held_out
    layer_counts = Counter(result.formats.values()).most_common()
    rows = {
        "Weights": size_sentence(result),
        "Layers": ", ".join(f"{count:,} in {name}" for name, count in layer_counts),
        "Activations": _activations_text(settings) or dtype,
        "Rounding": "with error feedback (GPTQ)" if settings.rounding == "gptq" else "to nearest",
    }
    if budget != Budget():
        rows["Budget"] = f"{budget}, {'met' if result.met else 'missed'}"
    if score.kl is not None:
        rows["KL from the original"] = f"{score.kl:.3g}"
    if score.top1 is not None:
        rows["Same first choice"] = f"{score.top1:.1%}"
    rows["SQNR of the output"] = decibels_text(score.sqnr_db)
    rows["Verdict"] = result.verdict

    lines = [
        f"# {_escape_markdown(label)}, quantised\n",
        "numstab wrote this folder. `from_pretrained` loads it once `compressed-tensors` is installed.\n",
        "| | |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in rows.items()),
        f"\nThe figures are of this folder, loaded with transformers in {dtype}, against the original in fp32. They "
        "come from inputs that neither scoring nor rounding saw. Other runtimes were not run.\n",
        *(f"- {_escape_markdown(note)}" for note in result.notes),
    ]
    (folder / _CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _activations_text(settings: QuantizeSettings) -> str:
    return ", ".join(
        f"{activations_name(scheme.activations)} with {scheme.weights.name}"
        for scheme in settings.schemes.values()
        if scheme.activations
    )


def _escape_markdown(text: str) -> str:
    """The text on one line, in a form that Markdown shows as it is."""
    return re.sub(r"([\\`*\[\]<>|&]|\b_)", r"\\\1", " ".join(text.split()))
