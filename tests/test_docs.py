import re
from pathlib import Path

import pytest

import numstab_core as ns

DOCS = Path(__file__).parents[1] / "docs"


def test_the_manuals_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in ("interface", "files", "comparing", "gradients", "training"):  # the second reads what the first saves
        for snippet in re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL):
            exec(snippet, {})  # noqa: S102
    assert ns.load("tracked.numstab").verdict == "risky"


@pytest.mark.parametrize("name", ns.__all__)
def test_each_public_name_exists_and_is_documented(name):
    assert getattr(ns, name).__doc__
    assert f"`{name}" in (DOCS / "interface.md").read_text()
