"""What recording costs a small transformer, whether its memory grows, and how fast a million rows open and draw."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers
from support.dashboard import linked_to, settle
from support.timing import best_of, print_table

import numstab_core as ns


def gpt(width: int, layers: int) -> torch.nn.Module:
    config = transformers.GPT2Config(
        vocab_size=2048, n_embd=width, n_layer=layers, n_head=4, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def steps(model: torch.nn.Module, shape: tuple[int, int], path: Path, every: int | None) -> Iterator[float]:
    """Trains for ever, and gives the seconds that each step took."""
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(2048, shape)
    with ns.record(model, path, optimizer, every) if every else nullcontext() as recorder:
        while True:
            started = time.perf_counter()
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            if recorder:
                recorder.step(loss)
            optimizer.zero_grad()
            yield time.perf_counter() - started


def cost(width: int, folder: Path) -> tuple[object, ...]:
    """Three copies take one step each in turn, so that a busy moment hits all alike."""
    runs = [steps(gpt(width, 3), (4, 256), folder / f"{width}-{every}.numstab", every) for every in (None, 10, 1)]
    plain, tenth, each = np.array(list(islice(zip(*runs, strict=True), 10, 90))).T.reshape(3, -1, 10).sum(2)
    return width, f"{100 * np.median(plain):.0f} ms", *(f"{np.median(t / plain) - 1:+.0%}" for t in (tenth, each))


def short_run(path: Path, every: int | None) -> float:
    """The seconds for 20 steps of a small encoder, with the recorder's set-up."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(8, 64, 256)
    optimizer, started = torch.optim.AdamW(model.parameters(), 1e-4), time.perf_counter()
    with ns.record(model, path, optimizer, every) if every else nullcontext() as recorder:
        for _ in range(20):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            if recorder:
                recorder.step(loss)
            optimizer.zero_grad()
    return time.perf_counter() - started


def first_and_later(folder: Path, every: int) -> list[float]:
    """Each recorded run over the plain ones on both sides of it. The first also imports and loads the recorder."""
    short_run(folder, None)
    times = [short_run(folder / f"{os.getpid()}-{n}.numstab", every if n % 2 else None) for n in range(7)]
    return [2 * times[n] / (times[n - 1] + times[n + 1]) - 1 for n in (1, 3, 5)]


def cost_of_a_short_run(folder: Path, every: int) -> tuple[object, ...]:
    with get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        costs = np.array(processes.starmap(first_and_later, [(folder, every)] * 5, chunksize=1))
    return every, f"{np.median(costs[:, 0]):+.0%}", f"{np.median(costs[:, 1:]):+.0%}"


def draw(path: Path) -> list[tuple[str, str]]:
    started = time.perf_counter()
    rows = len(ns.load(path).table)
    times = {f"open {rows:,} rows": time.perf_counter() - started}
    app = settle(linked_to(path))
    times |= best_of(2, Home=app.run)
    for view in ("Curves", "Layers", "Lost updates", "Loss scale"):
        app.switch_page("pages/Training.py").run().segmented_control(key="training_view").set_value(view)
        times |= best_of(2, **{f"Training: {view}": app.run})
    for page in ("Timeline", "Op_types", "Heatmaps"):
        times |= best_of(2, **{page: app.switch_page(f"pages/{page}.py").run})
        assert app.get("plotly_chart")
    return [(name, f"{seconds:.2f} s") for name, seconds in times.items()]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        short = [cost_of_a_short_run(Path(folder), every) for every in (10, 1)]
        print_table("20 steps with set-up (targets: +10% and +35%)", ("every", "first in a process", "later"), short)
        rows = [cost(width, Path(folder)) for width in (256, 512)]
        print_table("Recording (targets: +10% and +35%)", ("width", "plain step", "every=10", "every=1"), rows)

        with closing(steps(gpt(16, 4), (2, 16), path := Path(folder, "train.numstab"), 1)) as long:
            memory = [psutil.Process().memory_info().rss for _ in islice(long, 2600)]
        print(f"\nMemory after 260 and 2,600 recorded steps: {memory[259] / 1e6:.0f} MB, {memory[-1] / 1e6:.0f} MB")
        print_table(f"A recording of {path.stat().st_size / 1e6:.0f} MB", ("", "time"), draw(path))
