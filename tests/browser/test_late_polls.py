"""A poll can reach the server after its page was redrawn or left. Such a poll is ignored, and the others are not."""

import pytest
from playwright.sync_api import expect
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

from tests.browser.driving import PATIENCE_MS, go_to, settle
from tests.training.loops import train


class Wire:
    """Stands between a tab and the server, and notes the tab's polls and the runs that the server begins."""

    def __init__(self, page):
        self.page, self.polls, self.runs, self.answered_polls = page, [], 0, 0
        page.route_web_socket("**/_stcore/stream", self.connect)

    def connect(self, tab):
        self.tab, self.server = tab, tab.connect_to_server()
        self.tab.on_message(self.to_server)
        self.server.on_message(self.to_tab)

    def to_server(self, message):
        if BackMsg.FromString(message).rerun_script.is_auto_rerun:
            self.polls.append(message)
        self.server.send(message)

    def to_tab(self, message):
        sent = ForwardMsg.FromString(message)
        self.runs += sent.HasField("new_session")
        self.answered_polls += sent.script_finished == ForwardMsg.FINISHED_FRAGMENT_RUN_SUCCESSFULLY
        self.tab.send(message)

    def runs_begun_by(self, poll):
        before = self.runs
        self.server.send(poll)
        self.page.wait_for_timeout(1500)
        return self.runs - before


@pytest.fixture
def wire(page, address, tmp_path):
    """A followed recording, which polls for as long as it is shown. A job might end before its first poll."""
    wire = Wire(page)
    train(path := tmp_path / "t.numstab", 2)
    page.goto(f"{address}/Training?source={path}")
    for _ in range(PATIENCE_MS // 100):
        if wire.answered_polls:
            break
        page.wait_for_timeout(100)
    return wire


def test_a_poll_from_an_earlier_drawing_of_the_page_is_ignored(page, wire):
    assert wire.runs > wire.answered_polls > 0  # polls in good time do begin runs
    page.get_by_text("Follow the file").click()
    settle(page)
    assert wire.runs_begun_by(wire.polls[-1]) == 0


@pytest.mark.parametrize("way", ["by a button", "by a link"])
def test_a_poll_from_the_last_page_leaves_this_one_alone(page, wire, way):
    if way == "by a button":
        go_to(page, "Model run")
        page.get_by_role("button", name="Run", exact=True).click()
        expect(button := page.get_by_role("button", name="Find a fix")).to_be_visible()
        late = wire.polls[-1]
        button.click()
        shown = page.get_by_role("button", name="fix.py")
    else:
        late = wire.polls[-1]
        go_to(page, "Fix")  # which, with no plan, ends in st.stop()
        shown = page.get_by_text("Find the cheapest change")
    expect(shown).to_be_visible()
    settle(page)
    assert wire.runs_begun_by(late) == 0
    assert shown.is_visible()


def test_polls_keep_coming_through_each_redraw_of_a_followed_recording(page, address, tmp_path):
    model, _ = train(path := tmp_path / "t.numstab", 2)
    page.goto(f"{address}/Training?source={path}")
    for last_step in (1, 3, 5):
        expect(page.get_by_role("heading", name=f"Nothing goes wrong up to step {last_step}.")).to_be_visible()
        train(path, 2, model)
