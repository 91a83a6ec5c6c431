"""Whatever is done to a file that numstab saved, it gives the same figures, or says that it is damaged."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.results.showing.export import to_csv, to_json
from numstab_core.results.showing.kinds import headline
from tests.runs import KINDS

FORMAT_1 = Path(__file__).parents[1] / "released/format1"


def altered(data, whole):
    content = bytearray(whole)
    words = [found.start() for found in re.finditer(rb"[a-z\"]", content)]  # most other bytes are padding
    places = st.integers(0, len(content) - 1) | st.sampled_from(words)
    pieces = st.binary(min_size=1, max_size=1) | st.just(b"x") | st.binary(max_size=9)
    for place, piece in data.draw(st.lists(st.tuples(places, pieces), max_size=3)):
        content[place : place + 1] = piece
    return content[: data.draw(st.none() | places)]


def everything(path):
    try:
        run = ns.load(path)
    except ns.NumstabError as error:
        return str(error)
    return headline(run) + to_json(run) + to_csv(run.table)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(data=st.data())
def test_cut_or_altered_results(kind, saved_runs, tmp_path, data):
    whole = saved_runs[kind].read_bytes()
    (path := tmp_path / "r.numstab").write_bytes(content := altered(data, whole))
    is_earlier_state = kind == "training" and whole.startswith(content) and whole[len(content) :][:4] == b"\xff" * 4
    found = everything(path)
    assert re.search("damaged|cut off", found) or is_earlier_state or found == everything(saved_runs[kind])


@pytest.mark.parametrize("kind", ["scan", "training"])
@settings(max_examples=100)
@given(data=st.data())
def test_format_1_has_no_checksums_but_is_refused_or_usable(kind, tmp_path, data):
    (path := tmp_path / "r.numstab").write_bytes(altered(data, (FORMAT_1 / f"{kind}.numstab").read_bytes()))
    assert everything(path)


@pytest.mark.parametrize(("old", "new"), [(b'"risky"', b'"safe" '), (b'"recipe"', b'"recipx"')])
def test_an_altered_summary_is_never_believed(old, new, saved_runs, tmp_path):
    (tmp_path / "r.numstab").write_bytes(saved_runs["trace"].read_bytes().replace(old, new))
    with pytest.raises(ns.NumstabError, match="does not match its checksum"):
        ns.load(tmp_path / "r.numstab")
