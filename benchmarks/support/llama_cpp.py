"""Runs llama.cpp's own programs, which must be on the PATH."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

CONTEXT, CHUNKS = 512, 4  # llama-perplexity scores the second half of each chunk


def run(program: str, *arguments: object) -> tuple[str, float]:
    """Run a program, and return what it printed and how many seconds it took."""
    start = time.perf_counter()
    environment = {"OMP_WAIT_POLICY": "passive", **os.environ}
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, errors="replace", check=True, env=environment
    )
    return done.stdout, time.perf_counter() - start


def imatrix(original: Path, text: Path, destination: Path) -> float:
    _, seconds = run("llama-imatrix", "-m", original, "-f", text, "-o", destination, "-c", CONTEXT, "--no-ppl")
    return seconds


def quantize(original: Path, importance: Path, destination: Path, mix: str) -> float:
    _, seconds = run("llama-quantize", "--imatrix", importance, original, destination, mix)
    return seconds


def kl(original: Path, file: Path, text: Path) -> float:
    """The mean KL of a file from the original on a text, by llama-perplexity."""
    logits = original.with_suffix(f".{text.stem}")
    options = ("-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS, "--kl-divergence-base", logits)
    if not logits.exists():
        run("llama-perplexity", "-m", original, "-f", text, *options)
    printed, _ = run("llama-perplexity", "-m", file, *options, "--kl-divergence")
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])


def tokens_per_second(file: Path) -> tuple[float, float]:
    """How fast llama-bench reads a prompt, and how fast it generates."""
    printed, _ = run("llama-bench", "-m", file, "-p", 256, "-n", 32, "-r", 2, "-o", "json")
    prompt, generation = (test["avg_ts"] for test in json.loads(printed))
    return prompt, generation
