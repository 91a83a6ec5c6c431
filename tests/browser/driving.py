"""Starts the dashboard and Chromium, and waits for pages to settle."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
NUMSTAB = str(Path(sys.executable).with_name("numstab"))
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

PATIENCE_MS = 240_000  # on a fresh clone, the first scan waits for Numba to compile its kernels
expect.set_options(timeout=PATIENCE_MS)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(*command, cwd=None, **environment):
    """Runs a command that starts the dashboard, and gives its address."""
    port = free_port()
    settings = {"STREAMLIT_SERVER_HEADLESS": "true", "STREAMLIT_SERVER_PORT": str(port)}
    results = TemporaryDirectory()
    settings["NUMSTAB_RESULTS"] = results.name
    server = subprocess.Popen(command or [NUMSTAB], cwd=cwd, env=os.environ | settings | environment)
    address = f"http://127.0.0.1:{port}"
    try:
        for _ in range(600):
            assert server.poll() is None, "the server stopped"
            try:
                urllib.request.urlopen(f"{address}/_stcore/health").close()
                break
            except OSError:
                time.sleep(0.1)
        yield address
    finally:
        server.terminate()
        server.wait(30)
        results.cleanup()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
        yield browser
        browser.close()


def settle(page):
    """Waits until no script or job is running, and checks that the page shows no exception."""
    for _ in range(2):
        page.wait_for_timeout(250)
        expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")
        expect(page.get_by_test_id("stProgress")).to_have_count(0, timeout=300_000)
        expect(page.get_by_test_id("stSkeleton")).to_have_count(0)
    assert page.get_by_test_id("stException").all_inner_texts() == []


def go_to(page, label):
    page.get_by_test_id("stSidebar").get_by_role("link", name=label).click()
    expect(page).to_have_title(f"{label} · numstab")
    settle(page)


def download(page, label):
    """Clicks a download button once the page is at rest, and gives the file's path."""
    button = page.get_by_role("button", name=label)
    expect(button).to_be_visible()
    settle(page)
    with page.expect_download() as started:
        button.click()
    return Path(started.value.path())


def click_cell(page, scope, index):
    """Clicks the middle of a chart's cell with the mouse, as a person does."""
    cell = scope.locator(".barlayer .point path").nth(index)
    cell.scroll_into_view_if_needed()
    box = cell.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x, y, steps=3)
    page.wait_for_timeout(150)
    page.mouse.click(x, y)
    settle(page)
