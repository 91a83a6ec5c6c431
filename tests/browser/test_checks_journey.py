import numpy as np
from playwright.sync_api import expect

from tests.browser.driving import go_to, settle


def test_a_typed_backward_is_checked_and_survives_a_page_switch(page, address):
    page.goto(f"{address}/Gradient_check?preset=Bug:+wrong+sign")
    page.get_by_role("button", name="Check the gradient").click()
    expect(page.get_by_text("The gradient has the wrong sign.")).to_be_visible()
    page.get_by_text("Check another").click()
    page.get_by_role("textbox", name="Expression for").fill("-upstream * sin(x)")
    page.get_by_role("button", name="Check the gradient").click()
    expect(page.get_by_role("heading", name="The typed gradient of x is right.")).to_be_visible()
    settle(page)

    go_to(page, "Stability")
    page.get_by_role("button", name="Test it").click()
    expect(page.get_by_role("heading", name="with a score of")).to_be_visible()
    go_to(page, "Gradient check")
    page.get_by_text("Check another").click()
    expect(page.get_by_role("textbox", name="Expression for")).to_have_value("-upstream * sin(x)")


def test_an_uploaded_gradient_is_still_the_one_checked_after_a_visit_to_home(page, address, tmp_path):
    np.save(dump := tmp_path / "grad.npy", np.ones((8, 16)))
    page.goto(f"{address}/Gradient_check?preset=GELU")
    page.get_by_role("combobox", name="Gradient of").click()
    page.get_by_role("option", name="uploaded").click()
    page.get_by_label("A dump of the gradient").locator("input[type=file]").set_input_files(dump)
    expect(page.get_by_role("button", name="Remove", exact=True)).to_be_visible()
    go_to(page, "Home")
    go_to(page, "Gradient check")
    page.get_by_role("button", name="Check the gradient").click()
    expect(page.get_by_role("heading", name="The uploaded gradient of x is wrong.")).to_be_visible()
