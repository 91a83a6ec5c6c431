"""Makes the pictures in docs/. Run it with `make screenshots`, with ARGS="home fix" for only those."""

import sys
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.driving import chromium, serving, settle

IMAGES = Path(__file__).parents[2] / "docs" / "images"
PATIENCE_MS = 1_200_000
SHOTS = {
    "home": ("/?source=distilbert/distilgpt2", "Use fp16"),
    "model_run": ("/Model_run?source=run:google/flan-t5-small", "Peak along execution"),
    "fix": ("/Fix?source=run:google/flan-t5-small", "This very file"),
    "onnx": ("/Model_run?source=run:Xenova/all-MiniLM-L6-v2", "Peak along execution"),
    "tradeoffs": ("/Trade_offs?source=distilbert/distilgpt2&runtime=my+own+loader", "an estimated KL"),
    "quantising": ("/Trade_offs?source=HuggingFaceTB/SmolLM2-135M-Instruct", "an estimated KL"),
    "gguf": ("/Trade_offs?source=HuggingFaceTB/SmolLM2-135M-Instruct&runtime=llama.cpp", "an estimated KL"),
    "training": ("/Training?source=example:training", "What to do"),
    "tensor": (
        "/Heatmaps?source=example:transformer&tensor=layers.4.mlp_norm.weight&tensor_format=fp8_e4m3",
        "Each cell shows",
    ),
}

if __name__ == "__main__":
    with serving() as address, chromium() as browser:
        for name in sys.argv[1:] or SHOTS:
            path, awaited = SHOTS[name]
            page = browser.new_page(viewport={"width": 1280, "height": 1400 if name == "onnx" else 900})
            page.goto(address + path)
            if name == "fix":
                expect(page.get_by_text("What is open")).to_be_visible(timeout=PATIENCE_MS)
                page.get_by_role("button", name="Find a fix").click(timeout=PATIENCE_MS)
            expect(page.get_by_text(awaited).first).to_be_visible(timeout=PATIENCE_MS)
            expect(page.get_by_test_id("stProgress")).to_have_count(0, timeout=PATIENCE_MS)
            settle(page)
            settle(page)  # one job can follow another
            page.wait_for_timeout(1000)
            page.screenshot(path=IMAGES / f"{name}.png")
