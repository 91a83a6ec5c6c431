"""`quantize` beside llama-quantize with an imatrix, at the same size and from the same text.

llama-perplexity measures every KL, against the F16 file. Python's documentation calibrates both, and other parts of it
are the same domain. The other domain is Python's licence, on which no setting was tuned.

AutoRound joins in if it is installed, with datasets and sentencepiece. It writes only llama-quantize's own mixes.
"""

import importlib.util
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
WITH_AUTO_ROUND = ("HuggingFaceTB/SmolLM2-135M-Instruct", "Q4_K_M")  # it has no IQ4_XS
ALSO_BY_BYTES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "IQ4_XS")  # a budget in bytes does not limit the speed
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


def auto_round(model: str, mix: str, passages: list[str], destination: Path) -> None:
    """Its own search for scales, by an importance matrix, without its slow tuning."""
    from auto_round import AutoRound

    folder = destination.with_suffix("")
    rounder = AutoRound(model, scheme=f"GGUF:{mix}", iters=0, dataset=passages, nsamples=len(passages), seqlen=256)
    rounder.quantize_and_save(str(folder), format=f"gguf:{mix.lower()}")
    next(folder.rglob("*.gguf")).rename(destination)


def seconds_of(work, *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def compare(model: str, mixes: tuple[str, ...], folder: Path) -> list[tuple[str, ...]]:
    passages = write_texts(folder)
    original, importance = folder / "original.gguf", folder / "imatrix.gguf"
    ns.convert(model, original, "fp16", inputs=passages[0])
    imatrix_seconds = llama_cpp.imatrix(original, folder / "calibration.txt", importance)
    rows = []
    for mix in mixes:
        files = {name: folder / f"{name}-{mix}.gguf" for name in ("llama-quantize", "numstab", "AutoRound")}
        seconds = {
            "llama-quantize": imatrix_seconds + llama_cpp.quantize(original, importance, files["llama-quantize"], mix),
            "numstab": seconds_of(ns.quantize, model, files["numstab"], size=mix, inputs=passages),
        }
        if (model, mix) == WITH_AUTO_ROUND and importlib.util.find_spec("auto_round"):
            seconds["AutoRound"] = seconds_of(auto_round, model, mix, passages, files["AutoRound"])
        if (model, mix) == ALSO_BY_BYTES:
            file = files["numstab, by its bytes"] = folder / "by-bytes.gguf"
            size = files["llama-quantize"].stat().st_size
            seconds["numstab, by its bytes"] = seconds_of(ns.quantize, model, file, size=size, inputs=passages)
        figures = {}
        for name, time_taken in seconds.items():
            kls = (llama_cpp.kl(original, files[name], folder / text) for text in ("same.txt", "other.txt"))
            figures[name] = (
                files[name].stat().st_size / 1e6,
                *kls,
                time_taken,
                *llama_cpp.tokens_per_second(files[name]),
            )
            rows.append((f"{mix}, {name}", *(f"{figure:.4g}" for figure in figures[name])))
        ratios = (ours / theirs for ours, theirs in zip(figures["numstab"], figures["llama-quantize"], strict=True))
        rows.append(("numstab over llama-quantize", *(f"{ratio:.2f}" for ratio in ratios)))
    return rows


if __name__ == "__main__":
    for model, mixes in MIXES.items():
        with tempfile.TemporaryDirectory() as scratch:
            columns = ("", "MB", "KL, same", "KL, other", "seconds", "prompt tokens/s", "generated tokens/s")
            print_table(model, columns, compare(model, mixes, Path(scratch)))
