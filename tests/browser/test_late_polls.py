"""A poll that reached the server after its page was left would turn back to that page. So none is sent that late."""

from importlib.resources import files

import pytest
from playwright.sync_api import expect
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

from tests.browser.driving import PATIENCE_MS, go_to, settle
from tests.training.loops import train


class Wire:
    """Stands between a tab and the server. It notes what the tab asks for, and can hold back the server's messages."""

    def __init__(self, page):
        self.page, self.sent, self.held, self.holds_from = page, [], [], None
        page.route_web_socket("**/_stcore/stream", self.connect)

    def connect(self, tab):
        self.tab, self.server = tab, tab.connect_to_server()
        self.tab.on_message(self.to_server)
        self.server.on_message(self.to_tab)

    def to_server(self, message):
        asked = BackMsg.FromString(message)
        if asked.HasField("rerun_script"):
            self.sent.append("poll" if asked.rerun_script.fragment_id else "redraw")
        self.server.send(message)

    def to_tab(self, message):
        if self.held or (self.holds_from and self.holds_from(ForwardMsg.FromString(message))):
            self.held.append(message)
        else:
            self.tab.send(message)

    def release(self):
        held, self.held, self.holds_from = self.held, [], None
        for message in held:
            self.tab.send(message)

    def wait_until(self, condition):
        for _ in range(PATIENCE_MS // 50):
            if condition():
                return
            self.page.wait_for_timeout(50)
        raise TimeoutError


@pytest.fixture
def wire(page, address, tmp_path):
    """A followed recording, which polls for as long as it is shown. A job might end before its first poll."""
    wire = Wire(page)
    train(path := tmp_path / "t.numstab", 2)
    page.goto(f"{address}/Training?source={path}")
    expect(page.get_by_text("Follow the file")).to_be_visible()
    wire.wait_until(lambda: wire.sent[-2:] == ["poll", "poll"])
    return wire


def test_no_poll_follows_a_link_that_the_server_is_slow_to_answer(page, wire):
    wire.holds_from = lambda message: wire.sent[-1] == "redraw"
    page.get_by_test_id("stSidebar").get_by_role("link", name="Fix").click()
    page.wait_for_timeout(7000)  # several polls' time, and more than a lost one waits
    assert wire.sent[-1] == "redraw"
    wire.release()
    expect(page.get_by_text("Find the cheapest change")).to_be_visible()
    settle(page)
    assert page.title() == "Fix · numstab"


def test_no_poll_is_sent_while_the_page_is_being_redrawn(page, wire):
    wire.holds_from = lambda message: wire.sent[-1] == "redraw" and message.HasField("script_finished")
    page.get_by_role("radio", name="Layers").click()
    wire.wait_until(lambda: wire.held)
    page.wait_for_timeout(5000)
    assert wire.sent[-1] == "redraw"
    wire.release()
    wire.wait_until(lambda: wire.sent[-2:] == ["poll", "poll"])


def test_a_button_turns_the_page_while_a_job_is_being_polled(page, wire):
    go_to(page, "Model run")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("button", name="Find a fix").click()
    expect(page.get_by_role("button", name="fix.py")).to_be_visible()
    settle(page)
    assert page.title() == "Fix · numstab"


def test_a_download_that_is_clicked_during_a_redraw_arrives(page, wire):
    wire.holds_from = lambda message: wire.sent[-1] == "redraw" and message.HasField("delta")
    page.get_by_text("Follow the file").click()
    wire.wait_until(lambda: any(ForwardMsg.FromString(held).HasField("script_finished") for held in wire.held))
    with page.expect_download(timeout=20_000) as started:
        page.get_by_role("button", name="JSON").click()  # its file is one that the server has dropped
        wire.release()
    assert started.value.suggested_filename == "numstab.json"


def test_polls_keep_coming_through_each_redraw_of_a_followed_recording(page, address, tmp_path):
    model, _ = train(path := tmp_path / "t.numstab", 2)
    page.goto(f"{address}/Training?source={path}")
    for last_step in (1, 3, 5):
        expect(page.get_by_role("heading", name=f"Nothing goes wrong up to step {last_step}.")).to_be_visible()
        train(path, 2, model)


def test_polls_go_on_when_an_earlier_drawing_without_a_job_reaches_the_script_last(page):
    """Streamlit imports the script for each drawing, and Chromium can finish those imports out of order."""
    calls_out_of_order = """async (script) => {
      const {default: draw} = await import(URL.createObjectURL(new Blob([script], {type: "text/javascript"})));
      const setTriggerValue = () => (document.title = "polled");
      draw({data: {seconds: 0.1, drawing: "with a job", sentAt: 2}, setTriggerValue});
      draw({data: {seconds: null, drawing: "before the job", sentAt: 1}, setTriggerValue});
    }"""
    page.evaluate(calls_out_of_order, files("numstab_core.ui.state").joinpath("browser.js").read_text("utf-8"))
    expect(page).to_have_title("polled", timeout=10_000)
