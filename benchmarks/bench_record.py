"""What recording costs a small transformer, whether its memory grows, and how fast a million rows open and draw."""

import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers
from streamlit.testing.v1 import AppTest
from timing import best_of, print_table

import numstab_core as ns


def gpt(width: int, layers: int) -> torch.nn.Module:
    config = transformers.GPT2Config(
        vocab_size=2048, n_embd=width, n_layer=layers, n_head=4, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def train(model: torch.nn.Module, shape: tuple[int, int], steps: int, path: Path, every: int | None) -> list[int]:
    """Returns the resident memory after each step."""
    optimizer, tokens, memory = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(2048, shape), []
    path.unlink(missing_ok=True)
    with ns.record(model, path, optimizer, every) if every else nullcontext() as recorder:
        for _ in range(steps):
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            if recorder:
                recorder.step(loss)
            optimizer.zero_grad()
            memory.append(psutil.Process().memory_info().rss)
    return memory


def draw(path: Path) -> list[tuple[str, str]]:
    started = time.perf_counter()
    rows = len(ns.load(path).table)
    times = {f"open {rows:,} rows": time.perf_counter() - started}
    app = AppTest.from_file(Path(__file__).parents[1] / "app.py", default_timeout=300)
    app.query_params["source"] = str(path)
    while "job" in app.run().session_state:
        app.session_state["job"].thread.join()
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
        path = Path(folder, "train.numstab")
        rows = []
        for width in (256, 512):
            run = partial(train, gpt(width, 3), (4, 256), 10, path)
            times = best_of(4, plain=partial(run, None), tenth=partial(run, 10), each=partial(run, 1))
            costs = (f"{times[key] / times['plain'] - 1:+.0%}" for key in ("tenth", "each"))
            rows.append((width, f"{100 * times['plain']:.0f} ms", *costs))
        print_table("Recording (targets: +10% and +50%)", ("width", "plain step", "every=10", "every=1"), rows)

        memory = train(gpt(16, 4), (2, 16), 2600, path, 1)
        print(f"\nMemory after 260 and 2,600 recorded steps: {memory[259] / 1e6:.0f} MB, {memory[-1] / 1e6:.0f} MB")
        print_table(f"A recording of {path.stat().st_size / 1e6:.0f} MB", ("", "time"), draw(path))
