"""Whatever is done to a file that numstab saved, it is refused clearly, or all that reads it works."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.results.export import to_csv, to_json
from numstab_core.results.kinds import headline
from tests.runs import KINDS


def assert_refused_or_usable(path, content):
    path.write_bytes(content)
    with contextlib.suppress(ns.NumstabError):
        run = ns.load(path)
        assert all((headline(run), to_json(run), to_csv(run.table)))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(data=st.data())
def test_cut_or_altered_results(kind, saved_runs, tmp_path, data):
    content = bytearray(saved_runs[kind].read_bytes())
    words = [found.start() for found in re.finditer(rb"[a-z\"]", content)]  # most other bytes are padding
    places = st.integers(0, len(content) - 1) | st.sampled_from(words)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255) | st.just(ord("x"))), max_size=3)):
        content[place] = byte
    assert_refused_or_usable(tmp_path / "r.numstab", content[: data.draw(st.none() | places)])


@pytest.mark.parametrize(("old", "new"), [(b'"risky"', b'"safe" '), (b'"recipe"', b'"recipx"')])
def test_an_altered_summary_is_never_believed(old, new, saved_runs, tmp_path):
    (tmp_path / "r.numstab").write_bytes(saved_runs["trace"].read_bytes().replace(old, new))
    with pytest.raises(ns.NumstabError, match="does not match its checksum"):
        ns.load(tmp_path / "r.numstab")
