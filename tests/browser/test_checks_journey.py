from playwright.sync_api import expect

from tests.browser.driving import go_to, settle


def test_a_typed_backward_is_checked_and_survives_a_page_switch(page, address):
    page.goto(f"{address}/Gradient_check?preset=Bug:+wrong+sign")
    page.get_by_role("button", name="Check the gradient").click()
    expect(page.get_by_text("The gradient has the wrong sign.")).to_be_visible()
    page.get_by_label("Gradient of").fill("-upstream * sin(x)")
    page.get_by_role("button", name="Check the gradient").click()
    expect(page.get_by_role("heading", name="The gradient is right.")).to_be_visible()
    settle(page)

    go_to(page, "Stability")
    page.get_by_role("button", name="Test the example").click()
    expect(page.get_by_role("heading", name="with a score of")).to_be_visible()
    go_to(page, "Gradient check")
    expect(page.get_by_label("Gradient of")).to_have_value("-upstream * sin(x)")
