"""`quantize` beside llama-quantize with an imatrix, at the same size and from the same text.

llama-perplexity measures every KL, against the F16 file. Python's documentation calibrates both, and other parts of it
are the same domain. The other domain is Python's licence, on which no setting was tuned.
"""

import pydoc_data.topics
import sysconfig
import tempfile
import time
from pathlib import Path

from support import llama_cpp
from support.timing import print_table

import numstab_core as ns

MIXES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("IQ4_XS", "Q4_K_M"),
    "openai-community/gpt2": ("Q4_K_M", "Q3_K_M"),
}
PASSAGES, CHARACTERS = 20, 1500  # about 7,400 tokens


def write_texts(folder: Path) -> list[str]:
    """Write the three texts, and return the passages of the one that calibrates."""
    documentation = " ".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    step = len(documentation) // PASSAGES
    passages = [documentation[start : start + CHARACTERS] for start in range(0, PASSAGES * step, step)]
    between = [documentation[start : start + CHARACTERS] for start in range(step // 2, PASSAGES * step, 2 * step)]
    (folder / "calibration.txt").write_text("\n\n".join(passages))
    (folder / "same.txt").write_text("\n\n".join(passage for passage in between if passage not in passages))
    (folder / "other.txt").write_text(Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text())
    return passages


def compare(model: str, mixes: tuple[str, ...], folder: Path) -> list[tuple[str, ...]]:
    passages = write_texts(folder)
    original, importance = folder / "original.gguf", folder / "imatrix.gguf"
    ns.convert(model, original, "fp16", inputs=passages[0])
    imatrix_seconds = llama_cpp.imatrix(original, folder / "calibration.txt", importance)
    rows = []
    for mix in mixes:
        theirs, ours = folder / f"theirs-{mix}.gguf", folder / f"ours-{mix}.gguf"
        their_seconds = imatrix_seconds + llama_cpp.quantize(original, importance, theirs, mix)
        start = time.perf_counter()
        ns.quantize(model, ours, size=mix, inputs=passages)
        figures = {}
        for file, seconds in ((theirs, their_seconds), (ours, time.perf_counter() - start)):
            kls = (llama_cpp.kl(original, file, folder / text) for text in ("same.txt", "other.txt"))
            figures[file] = (file.stat().st_size / 1e6, *kls, seconds, *llama_cpp.tokens_per_second(file))
        ratios = (mine / other for mine, other in zip(figures[ours], figures[theirs], strict=True))
        rows += [
            (f"{mix}, llama-quantize", *(f"{figure:.4g}" for figure in figures[theirs])),
            (f"{mix}, numstab", *(f"{figure:.4g}" for figure in figures[ours])),
            ("ratio", *(f"{ratio:.2f}" for ratio in ratios)),
        ]
    return rows


if __name__ == "__main__":
    for model, mixes in MIXES.items():
        with tempfile.TemporaryDirectory() as scratch:
            columns = ("", "MB", "KL, same", "KL, other", "seconds", "prompt tokens/s", "generated tokens/s")
            print_table(model, columns, compare(model, mixes, Path(scratch)))
