"""The README and the manual are run, and their links followed."""

import re
import shlex
import subprocess
from functools import cache
from pathlib import Path

import pytest

import numstab_core as ns
from tests.cli.driving import numstab

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def gist(text):
    """Without what depends on the processor, the terminal's width or a script's name."""
    return re.sub(r"\s+", "", re.sub(r"\(\S+:\d+\)|\d[\d.,]*(?:e[-+]\d+)?", "#", text))


def test_the_commands_and_snippets_run_and_print_what_is_shown(tmp_path, monkeypatch, capsys, hub_model):
    for model in ("distilbert/distilgpt2", "google/flan-t5-small", "sentence-transformers/all-MiniLM-L6-v2"):
        hub_model(model)
    hub_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("os.execve", lambda *_: None)  # the browser tests start the dashboard

    @cache
    def run_line(line):
        program, *arguments = shlex.split(line, comments=True)
        if program == "make":
            subprocess.run([program, "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            return ""
        result = numstab(*arguments)
        assert (program, result.exit_code) == ("numstab", int("exits with 1" in line)), result.output
        return result.output

    printed = ""
    for kind, text in re.findall(r"```(sh|python|text)\n(.*?)```", "".join(map(Path.read_text, PAGES)), re.DOTALL):
        if kind == "sh":
            printed = "".join(map(run_line, text.splitlines()))
        elif kind == "python":
            exec(text, {})  # noqa: S102
            printed = capsys.readouterr().out
        else:
            assert [line for line in text.splitlines() if gist(line.strip(" …")) not in gist(printed)] == [], printed
    assert ns.load("tracked.numstab").verdict == "risky"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").rstrip("?") for heading in headings]


@pytest.mark.parametrize("name", ns.__all__)
def test_each_public_name_exists_and_is_documented(name):
    assert getattr(ns, name).__doc__
    assert f"`{name}" in (ROOT / "docs/interface.md").read_text()


def test_each_path_in_the_architecture_exists():
    text = (ROOT / "docs/architecture.md").read_text().split("## Checks")[0]
    paths = re.findall(r"`(\w+(?:/\w+)+(?:\.py)?)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / "numstab_core" / path).exists()] == []
