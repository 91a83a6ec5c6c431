"""What numstab saves is no easier to read than its user meant."""

import os

import numpy as np
import pytest
import transformers

import numstab_core as ns
from tests.cli.driving import numstab
from tests.models.tiny import FOR_TEXT, lines, saved, words


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_that_is_replaced_keeps_its_mode_and_its_link(tmp_path, mode):
    path, link = tmp_path / "r.numstab", tmp_path / "latest.numstab"
    ns.scan({"old": np.ones(3)}).save(path)
    path.chmod(mode)
    link.symlink_to(path)
    ns.scan({"new": np.ones(3)}).save(link)
    assert (path.stat().st_mode & 0o777, set(ns.load(path).table["name"]), link.is_symlink()) == (mode, {"new"}, True)
    assert sorted(os.listdir(tmp_path)) == ["latest.numstab", "r.numstab"]


def test_a_read_only_file_is_not_replaced(tmp_path):
    (run := ns.scan({"w": np.ones(3)})).save(tmp_path / "r.numstab")
    (tmp_path / "r.numstab").chmod(0o400)
    with pytest.raises(ns.NumstabError, match="is read-only"):
        run.save(tmp_path / "r.numstab")


def test_a_report_has_no_text_of_the_users_unless_they_ask(tmp_path):
    saved(folder := tmp_path / "model", transformers.LlamaForCausalLM, **FOR_TEXT)
    texts = words(5)
    numstab(
        "trace", folder, "--format", "bf16", "--data", lines(tmp_path / "a.txt", texts), "-o", tmp_path / "r.numstab"
    )
    for option, is_quoted in (((), False), (["--include-text"], True)):
        numstab("report", tmp_path / "r.numstab", tmp_path / "r.html", *option)
        body = (tmp_path / "r.html").read_text().partition("</head>")[2]
        assert (any(text in body for text in texts), "first choice" in body) == (is_quoted, is_quoted)
