import io
import json

import numpy as np
from playwright.sync_api import expect

from tests.browser.driving import PATIENCE_MS, download


def test_five_sessions_at_once_keep_their_files_and_results_apart(browser, address):
    pages = [browser.new_context().new_page() for _ in range(5)]
    for page in pages:
        page.set_default_timeout(PATIENCE_MS)
        page.goto(address)
    for number, page in enumerate(pages):  # all under one name
        np.savez(content := io.BytesIO(), **{f"tensor{number}": np.full((500, 500), 1e5 * (number + 1))})
        upload = {"name": "model.npz", "mimeType": "", "buffer": content.getvalue()}
        page.locator("input[type=file]").set_input_files(upload)
    for number, page in enumerate(pages):
        (tensor,) = json.loads(download(page, "JSON").read_text())["tensors"]
        assert (tensor["name"], tensor["max"]) == (f"tensor{number}", 1e5 * (number + 1))
    pages[0].get_by_test_id("stSidebar").get_by_role("button", name="close").first.click()
    expect(pages[0].get_by_role("heading", name="Does your model survive")).to_be_visible()
    pages[1].goto(pages[1].url.replace("/?", "/Heatmaps?") + "&tensor=tensor1")  # which reads its file again
    expect(pages[1].get_by_role("dialog")).to_contain_text("Each cell shows")
    for page in pages:
        page.context.close()
