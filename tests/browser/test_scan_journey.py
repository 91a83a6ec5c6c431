import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from tests.browser.driving import click_cell, download, go_to, serving, settle


def test_from_an_upload_to_a_single_element_and_back_by_a_cold_link(page, address, hub_model):
    page.goto(address)
    page.locator("input[type=file]").set_input_files(
        {"name": "x.npy", "mimeType": "", "buffer": b"version https://git-lfs.github.com/spec/v1"}
    )
    expect(page.get_by_role("alert")).to_contain_text("x.npy is a Git LFS pointer")
    page.locator("input[type=file]").set_input_files(f"{hub_model('distilbert/distilgpt2')}/model.safetensors")
    expect(page.get_by_role("heading", name="The weights fit fp16")).to_be_visible()
    expect(page.get_by_text("176 MB", exact=True)).to_have_count(2)
    assert len(json.loads(download(page, "JSON").read_text())["tensors"]) == 82

    for label, sentence in (("Timeline", "No tensor is"), ("Op types", "No op type"), ("Heatmaps", "No tensor is")):
        go_to(page, label)
        expect(page.get_by_text(sentence).first).to_be_visible()
        expect(page.locator(".js-plotly-plot").first).to_be_visible()

    click_cell(page, page, 0)  # the top left corner
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("transformer.wpe.weight")
    expect(dialog).to_contain_text("the worst of 32 by 16 elements")
    click_cell(page, dialog, 100)
    expect(dialog).to_contain_text("Each cell is one element")

    linked = page.context.new_page()
    linked.goto(page.url)
    expect(linked.get_by_role("dialog")).to_contain_text("Each cell is one element")

    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    settle(page)
    click_cell(page, page, 0)
    expect(dialog).to_contain_text("the worst of 32 by 16 elements")


def test_the_map_opens_down_to_a_tensor(page, address, tmp_path):
    tensors = {f"h.{i}.{part}": np.ones((9, 9), "f4") for i in range(2) for part in ("up", "down")}
    np.savez(tmp_path / "x.npz", **tensors | {"h.1.down": np.full((9, 9), 7e4, "f4")})
    page.goto(f"{address}/Heatmaps?source={tmp_path}/x.npz&layout=map")
    tiles = page.locator(".treemaplayer .slice")
    expect(tiles).to_have_count(7)
    settle(page)
    tiles.filter(has_text="h.1").click(position={"x": 30, "y": 8})
    expect(tiles).to_have_count(3)
    settle(page)
    tiles.filter(has_text="down").click()
    expect(page.get_by_role("dialog")).to_contain_text("h.1.down")


def test_names_are_shown_as_typed(page, address, tmp_path):
    name = "m.__init__.![a](x.png)<b>w</b>"
    np.savez(tmp_path / "x.npz", **{name: np.float32([7e4])})
    page.goto(f"{address}/Timeline?source={tmp_path}/x.npz")
    expect(page.get_by_text("is unsafe in fp16").first).to_contain_text(name)
    go_to(page, "Home")
    expect(page.get_by_test_id("stText").first).to_contain_text(name)


def test_the_wheel_works_outside_the_checkout(page, tmp_path):
    def run(*command, **options):
        return subprocess.run([sys.executable, "-m", *map(str, command)], check=True, capture_output=True, **options)

    run("hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=Path(__file__).parents[2])
    run("pip", "install", "--no-deps", "--no-index", "--target", site := tmp_path / "site", *tmp_path.glob("*.whl"))
    assert {path.name for path in site.iterdir() if "-" not in path.name} == {"bin", "numstab_core"}
    assert (site / "numstab_core/charts/report.css").is_file()
    np.save(tmp_path / "x.npy", np.ones(3))
    command = site / "bin/numstab"
    printed = subprocess.check_output(
        [command, "scan", "x.npy"], cwd=tmp_path, env={"PYTHONPATH": str(site)}, text=True
    )
    assert printed.startswith("x.npy: The weights are safe")
    with serving(command, "dashboard", "x.npy", cwd=tmp_path, PYTHONPATH=str(site)) as address:
        page.goto(f"{address}/Heatmaps")
        expect(page.get_by_text("The weights fit fp16")).to_be_visible()
        expect(page.get_by_test_id("stSidebarNav")).to_have_count(0)  # so the packaged settings were read
