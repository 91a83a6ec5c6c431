from playwright.sync_api import expect

from tests.browser.driving import click_cell, go_to, settle


def test_from_safe_weights_to_the_op_that_overflows(page, address):
    page.goto(address)
    page.get_by_role("button", name="Open the example").click()
    page.get_by_role("button", name="Run it, to check its activations too").click()
    expect(page.get_by_text("linear in layers.4.mlp.down reaches")).to_be_visible()
    page.get_by_role("button", name="cast bf16", exact=True).first.click()
    expect(page.get_by_role("heading", name="The model is safe in bf16 under cast.")).to_be_visible()
    settle(page)
    go_to(page, "Heatmaps")
    click_cell(page, page, 0)
    expect(page.get_by_role("dialog")).to_contain_text("embed_tokens.embedding")
    page.reload()
    expect(page.get_by_role("dialog")).to_contain_text("bf16")


def test_from_a_comparison_to_the_error_map_of_the_difference(page, address):
    page.goto(f"{address}/Compare")
    page.get_by_role("button", name="Compare the example").click()
    page.get_by_role("link", name="See its error map").click()
    expect(page.get_by_role("dialog")).to_contain_text("layers.3.attn.out.weight")
    expect(page.get_by_role("dialog")).to_contain_text("Each cell shows")
