"""Makes the pictures in docs/. Run it with `make screenshots`, with ARGS="home fix" for only those."""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

import numstab_core as ns
from tests.browser.driving import chromium, serving, settle
from tests.gguf_files.tiny_models import TEXTS, altered

IMAGES = Path(__file__).parents[2] / "docs" / "images"
PATIENCE_MS = 1_200_000
SHOTS = {
    "home": ("/?source=distilbert/distilgpt2", "Use fp16"),
    "model_run": ("/Model_run?source=run:google/flan-t5-small", "Peak along execution"),
    "fix": ("/Fix?source=run:google/flan-t5-small", "This very file"),
    "onnx": ("/Model_run?source=run:Xenova/all-MiniLM-L6-v2", "Peak along execution"),
    "diffusers": ("/Model_run?source=run:stabilityai/sdxl-vae", "Peak along execution"),
    "tradeoffs": ("/Trade_offs?source=distilbert/distilgpt2&runtime=my+own+loader", "an estimated KL"),
    "quantising": ("/Trade_offs?source=HuggingFaceTB/SmolLM2-135M-Instruct", "an estimated KL"),
    "gguf": ("/Trade_offs?source=HuggingFaceTB/SmolLM2-135M-Instruct&runtime=llama.cpp", "an estimated KL"),
    "ranking": ("/Compare?about=port", "candidates against"),
    "training": ("/Training?source=example:training", "What to do"),
    "tensor": (
        "/Heatmaps?source=example:transformer&tensor=layers.4.mlp_norm.weight&tensor_format=fp8_e4m3",
        "Each cell shows",
    ),
}


def rank_files(page, folder):
    """Write SmolLM2 as several GGUF files, one of them with a wrong RoPE base, and have Compare rank them."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for format in ("Q4_0", "IQ4_XS", "Q4_K_M", "Q8_0"):
        ns.convert(model, folder / f"SmolLM2-{format}.gguf", format, inputs=TEXTS[0])
    altered(folder / "SmolLM2-Q8_0.gguf", folder / "SmolLM2-Q8_0-other.gguf", settings={".rope.freq_base": 1e4})
    for box, text in (
        (page.get_by_role("textbox").first, model),
        (page.get_by_label("Or a path or a Hugging Face id"), str(folder)),
        (page.locator("textarea").first, "\n".join(text for text in TEXTS[6:22] if "\n" not in text)),
    ):
        box.fill(text)
        box.blur()
        settle(page)
    page.get_by_role("combobox", name="Which of its files").click()
    page.get_by_text("Select all").click()
    page.keyboard.press("Escape")
    settle(page)
    page.get_by_role("button", name="Rank them").click()


if __name__ == "__main__":
    with serving() as address, chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or SHOTS:
            path, awaited = SHOTS[name]
            page = browser.new_page(viewport={"width": 1280, "height": {"onnx": 1400, "ranking": 1100}.get(name, 900)})
            page.goto(address + path)
            if name == "ranking":
                rank_files(page, Path(scratch))
            if name == "fix":
                expect(page.get_by_text("What is open")).to_be_visible(timeout=PATIENCE_MS)
                page.get_by_role("button", name="Find a fix").click(timeout=PATIENCE_MS)
            expect(page.get_by_text(awaited).first).to_be_visible(timeout=PATIENCE_MS)
            expect(page.get_by_test_id("stProgress")).to_have_count(0, timeout=PATIENCE_MS)
            settle(page)
            settle(page)  # one job can follow another
            page.wait_for_timeout(1000)
            page.screenshot(path=IMAGES / f"{name}.png")
