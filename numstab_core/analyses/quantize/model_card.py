"""The README of a quantised folder: what was done, and what was measured."""

import re
from collections import Counter
from pathlib import Path

from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import Budget, Settings
from numstab_core.base.phrases import size_text
from numstab_core.engine.schemes import activations_name
from numstab_core.results.wording import decibels_text

_CARD, _ORIGINAL = "README.md", "README.original.md"


def write_card(folder: Path, label: str, result: Quantisation, settings: Settings, budget: Budget, dtype: str) -> None:
    """The original's card stays beside it, since it may hold the licence."""
    if (folder / _CARD).is_file():
        (folder / _CARD).replace(folder / _ORIGINAL)
    found, counts = result.held_out, Counter(result.formats.values()).most_common()
    rows = {
        "Weights": f"{size_text(result.bytes)}, at {result.bits:.2f} bits for each quantised weight",
        "Layers": ", ".join(f"{count:,} in {name}" for name, count in counts),
        "Activations": _activations(settings) or dtype,
        "Rounding": "with error feedback (GPTQ)" if settings.rounding == "gptq" else "to nearest",
        "Budget": "" if budget == Budget() else f"{budget}, {'met' if result.met else 'missed'}",
        "KL from the original": "" if found.kl is None else f"{found.kl:.3g}",
        "Same first choice": "" if found.top1 is None else f"{found.top1:.1%}",
        "SQNR of the output": decibels_text(found.sqnr_db),
        "Verdict": result.verdict,
    }
    lines = [
        f"# {_as_text(label)}, quantised\n",
        "numstab wrote this folder. `from_pretrained` loads it once `compressed-tensors` is installed.\n",
        "| | |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in rows.items() if value),
        f"\nThe figures are of this folder, loaded with transformers in {dtype}, against the original in fp32. They "
        "come from inputs that neither scoring nor rounding saw. Other runtimes were not run.\n",
        *(f"- {_as_text(note)}" for note in result.notes),
    ]
    (folder / _CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _activations(settings: Settings) -> str:
    schemes = settings.schemes.values()
    return ", ".join(f"{activations_name(s.activations)} with {s.weights.name}" for s in schemes if s.activations)


def _as_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|\b_)", r"\\\1", " ".join(text.split()))
