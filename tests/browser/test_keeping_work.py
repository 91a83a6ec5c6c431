"""Reloads, restarts, Cancel and hasty clicks, which only a real browser and server can do."""

import io

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from tests.browser.driving import go_to, serving, settle

SLOW = "/Model_run?source=run:distilbert/distilgpt2"


def file(name, value):
    np.savez(content := io.BytesIO(), w=np.full((300, 300), value, "f4"))
    return {"name": name, "mimeType": "", "buffer": content.getvalue()}


def workers_of(address):
    port = address.rpartition(":")[2]
    (server,) = (child for child in psutil.Process().children() if child.environ().get("STREAMLIT_SERVER_PORT") == port)
    return server.children()


def test_a_job_outlasts_a_reload_and_cancel_ends_its_process(page, address, hub_model):
    hub_model("distilbert/distilgpt2")
    page.goto(address + SLOW)
    expect(page.get_by_test_id("stProgress")).to_contain_text("Running distilbert/distilgpt2")
    before, workers = page.url, workers_of(address)
    page.reload()
    expect(page.get_by_test_id("stProgress")).to_contain_text("Running distilbert/distilgpt2")
    assert ("job=" in before, page.url) == (True, before)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("Cancelled: Running distilbert/distilgpt2.")).to_be_visible()
    assert sum(not worker.is_running() for worker in workers) == 1


def test_a_killed_worker_gives_a_message_and_another_tab_lives_on(page, address, hub_model):
    hub_model("distilbert/distilgpt2")
    other = page.context.new_page()
    other.goto(f"{address}/Compare")
    other.get_by_role("button", name="Compare the example").click()
    expect(other.get_by_role("link", name="See its error map")).to_be_visible()
    page.goto(address + SLOW)
    expect(page.get_by_test_id("stProgress")).to_be_visible()
    for worker in workers_of(address):
        worker.kill()
    expect(page.get_by_role("alert")).to_contain_text("was killed")
    other.get_by_role("link", name="See its error map").click()
    expect(other.get_by_role("dialog")).to_contain_text("Each cell shows")


def test_a_plan_outlasts_a_reload_and_a_restart_until_it_is_deleted(page, tmp_path):
    plan = page.get_by_text("Asked for fp16")
    with serving(NUMSTAB_RESULTS=str(tmp_path)) as address:
        page.goto(f"{address}/Fix")
        page.get_by_label("Prompts, one on each line").fill("my first prompt\nmy second")
        page.get_by_role("button", name="Find a fix").click()
        expect(plan).to_be_visible()
        go_to(page, "Stability")
        page.reload()
        go_to(page, "Fix")
        expect(plan).to_be_visible()
    with serving(NUMSTAB_RESULTS=str(tmp_path)) as address:
        page.goto(address)
        page.get_by_role("button", name="Show", exact=True).click()
        expect(plan).to_be_visible()
        expect(page.get_by_test_id("stCaptionContainer").filter(has_text="my first prompt")).to_be_visible()
        go_to(page, "Home")
        page.get_by_role("button", name="delete icon").first.click()
        expect(page.get_by_text("Recent results")).to_have_count(0)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("delay_ms", [100, 400])
def test_a_click_right_after_an_upload_shows_that_upload(page, address, delay_ms):
    page.goto(f"{address}/?source=example:history")
    page.get_by_text("Open another").click()
    settle(page)
    arrived = []
    page.on("requestfinished", lambda request: arrived.append(request.method))
    page.locator("input[type=file]").set_input_files([file(f"step-{step}.npz", step) for step in (1, 2, 3)])
    while arrived.count("PUT") < 3:  # the browser abandons files that are still on their way
        page.wait_for_timeout(10)
    page.wait_for_timeout(delay_ms)
    go_to(page, "Timeline")
    expect(page.get_by_role("heading", name="Timeline of step-1.npz and 2 more")).to_be_visible()
    settle(page)


@pytest.mark.parametrize("chosen", ["by a link, still opening", "by a link", "by typing"])
def test_the_sidebar_s_choices_outlast_a_page_switch_and_a_reload(page, address, tmp_path, chosen):
    np.save(path := tmp_path / "w.npy", np.float32([4e4]))  # 0.7 bits below the largest value of fp16
    page.goto(f"{address}/?source={path}&formats=fp16" + ("" if chosen == "by typing" else "&min_headroom_bits=0.5"))
    if chosen != "by a link, still opening":
        page.get_by_label("Headroom (bits)", exact=True).fill("0.5")
    go_to(page, "Timeline")
    expect(page.get_by_text("The weights fit fp16.")).to_be_visible(timeout=5000)
    page.reload()
    expect(page.get_by_text("Overall:").locator("..")).to_contain_text("The weights fit fp16.")


def test_a_new_result_folds_the_form_away_and_back_returns_to_the_last(page, address):
    page.goto(address)
    page.locator("input[type=file]").set_input_files(file("first.npz", 1))
    expect(page.get_by_role("heading", name="first.npz:")).to_be_visible()
    page.get_by_text("Open another").click()
    page.locator("input[type=file]").set_input_files(file("second.npz", 2))
    expect(page.get_by_role("heading", name="second.npz:")).to_be_visible()
    expect(page.get_by_role("heading", name="Recent results")).to_be_hidden()
    page.wait_for_timeout(3500)  # until then, an earlier address is taken for a late message
    for _ in range(4):  # the job had addresses of its own
        if page.get_by_role("heading", name="first.npz:").count():
            break
        page.go_back()
        settle(page)
    expect(page.get_by_role("heading", name="first.npz:")).to_be_visible(timeout=5000)


def test_leaving_during_an_upload_asks_first(page, address):
    waiting, asked = [], []
    page.route("**/upload_file/**", lambda route: waiting.append(route))
    page.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    page.goto(address)
    settle(page)
    page.locator("input[type=file]").set_input_files(file("slow.npz", 1))
    while not waiting:
        page.wait_for_timeout(50)
    page.get_by_role("link", name="Timeline").click()
    waiting[0].continue_()
    expect(page.get_by_role("heading", name="slow.npz:")).to_be_visible()
    assert ["upload is still running" in message for message in asked] == [True]


def test_a_reload_keeps_the_runtime_on_trade_offs(page, address, tmp_path):
    np.save(path := tmp_path / "w.npy", np.ones((9, 9), "f4"))
    page.goto(f"{address}/Trade_offs?source={path}")
    page.get_by_role("radio", name="my own loader").click()
    expect(page.get_by_text("One safetensors file")).to_be_visible()
    page.reload()
    expect(page.get_by_role("radio", name="my own loader")).to_be_checked()
