import math

from playwright.sync_api import expect

from tests.browser.driving import click_cell, settle
from tests.training.loops import train


def test_the_page_sees_a_running_recording_break(page, address, tmp_path):
    train(path := tmp_path / "train.numstab", 4, every=1)
    page.goto(f"{address}/Training?source={path}&training_view=Layers&role=weight")
    expect(page.get_by_role("heading", name="Nothing goes wrong up to step 3.")).to_be_visible()
    train(path, 1, first_step=4, before=lambda _, model: model.second.bias.fill_(math.nan))
    expect(page.get_by_role("heading", name="The run breaks at step 4, in second.")).to_be_visible()
    settle(page)
    click_cell(page, page, 1)
    expect(page.get_by_role("combobox", name="Magnitudes over time")).to_have_value("first.bias")
