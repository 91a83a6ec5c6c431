import shutil

import pytest
from playwright.sync_api import expect

import numstab_core as ns
from numstab_core.results.showing.kinds import headline
from tests.browser.driving import download, settle
from tests.cli.driving import numstab
from tests.runs import KINDS, NAME


def assert_draws_offline(browser, path):
    context, troubles = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("request", lambda request: troubles.append(request.url))
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.goto(path.as_uri())
    charts = page.locator(".plotly-graph-div")
    assert charts.count() >= 1
    expect(charts.filter(has=page.locator(".main-svg"))).to_have_count(charts.count())
    text, images = page.locator("body").inner_text(), page.locator("img").count()
    context.close()
    assert (troubles, images) == ([path.as_uri()], 0)
    return text


@pytest.mark.parametrize("kind", KINDS)
def test_any_run_becomes_one_file_in_which_names_stay_text(kind, saved_runs, browser, tmp_path):
    path = tmp_path / "report.html"
    assert numstab("report", saved_runs[kind], path).exit_code == 0
    text, run = assert_draws_offline(browser, path), ns.load(saved_runs[kind])
    assert all(words in text for words in (NAME, headline(run), run.evidence, run.findings[0].message))


def test_the_button_gives_it_too_and_only_a_report_is_written_over(page, address, browser, saved_runs, tmp_path):
    page.goto(f"{address}/?source=example:transformer")
    expect(page.get_by_role("button", name="Report")).to_be_visible()
    settle(page)  # for the job that follows the scan
    path = shutil.copy(download(page, "Report"), tmp_path / "report.html")
    assert "Example transformer" in assert_draws_offline(browser, path)
    assert numstab("report", saved_runs["scan"], path).exit_code == 0
    assert "left alone" in numstab("report", saved_runs["scan"], saved_runs["trace"]).stderr
