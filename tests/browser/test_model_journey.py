from pathlib import Path

import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

from tests.browser.driving import click_cell, download, go_to, settle


def test_from_a_checkpoint_to_the_op_that_overflows(page, address):
    page.goto(address)
    page.get_by_role("button", name="Open the example").click()
    page.get_by_role("button", name="Try each recipe").click()
    expect(page).to_have_title("Model run · numstab")
    expect(page.get_by_text("linear in layers.4.mlp.down reaches").first).to_be_visible()
    expect(page.get_by_text("MXFP4").first).to_be_visible()
    settle(page)
    click_cell(page, page, 2)  # the chart's third row
    expect(page.get_by_role("heading", name="Checks of cast bf16")).to_be_visible()
    go_to(page, "Heatmaps")
    click_cell(page, page, 0)
    expect(page.get_by_role("dialog")).to_contain_text("embed_tokens.embedding")
    page.reload()
    expect(page.get_by_role("dialog")).to_contain_text("embed_tokens.embedding")


def test_from_a_verdict_to_a_fix_and_to_a_converted_checkpoint(page, address):
    page.goto(f"{address}/Model_run?source=run:example:transformer")
    page.get_by_role("button", name="Find a fix").click()
    assert "def apply(model):" in download(page, "fix.py").read_text()

    go_to(page, "Trade-offs")
    page.get_by_role("button", name="Open this model's checkpoint").click()
    expect(page.get_by_text("an estimated KL")).to_be_visible()
    page.get_by_role("radio", name="my own loader").click()
    expect(page.get_by_text("One safetensors file")).to_be_visible()
    settle(page)
    page.get_by_label("Pins:").fill("lm_head.weight = fp8_e5m2")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("1 tensor in fp8_e5m2")).to_be_visible()
    page.get_by_role("button", name="Convert to safetensors").click()
    assert load_file(download(page, "Download converted.safetensors"))["lm_head.weight"].dtype == torch.float8_e5m2


def test_from_a_comparison_to_the_error_map_of_the_difference(page, address):
    page.goto(f"{address}/Compare")
    page.get_by_role("button", name="Compare the example").click()
    page.get_by_role("link", name="See its error map").click()
    expect(page.get_by_role("dialog")).to_contain_text("layers.3.attn.out.weight")
    expect(page.get_by_role("dialog")).to_contain_text("Each cell shows")


def test_from_a_graph_that_gives_nan_to_an_fp16_file_that_passes(page, address, hub_model):
    original = Path(hub_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "onnx/model.onnx")
    page.goto(address)
    page.locator("input[type=file]").set_input_files(original)
    page.get_by_role("button", name="Run the graph").click()
    expect(page.get_by_text("uses the constant /Constant_1_output_0").first).to_be_visible()
    page.get_by_role("button", name="Find a fix").last.click()
    page.get_by_role("button", name="Write the fp16 model").click()
    expect(page.get_by_text("The written file is safe")).to_be_visible()
    assert download(page, "Download model_fp16.onnx").stat().st_size < 0.52 * original.stat().st_size
