import contextlib
import json
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import numstab_core as ns
from numstab_core.files import limits
from numstab_core.files.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions, flat_range
from tests.files.reading import sample

TENSORS = {"a": sample(5, 7), "b": sample(9).half()}
WRITERS = {
    "m.safetensors": lambda path: save_file(TENSORS, path),
    "m.pt": lambda path: torch.save(TENSORS | {"c": np.ones(2)}, path),
    "old.pth": lambda path: torch.save(TENSORS, path, _use_new_zipfile_serialization=False),
    "m.npy": lambda path: np.save(path, TENSORS["a"].numpy()),
    "m.npz": lambda path: np.savez_compressed(path, a=TENSORS["a"].numpy()),
}


def safetensors_with(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_anywhere_is_refused_by_name(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    whole = path.read_bytes()
    for size in (*range(1, len(whole), 7), len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ns.NumstabError, match=f"{name} is .*cut off"):
            ns.scan(path)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=150)
@given(changes=st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=3))
def test_an_altered_file_gives_a_result_or_a_clear_error(name, tmp_path, changes):
    WRITERS[name](path := tmp_path / name)
    content = bytearray(path.read_bytes())
    for place, byte in changes:
        content[int(place * len(content))] = byte
    path.write_bytes(content)
    with contextlib.suppress(ns.NumstabError):
        assert ns.scan(path).verdict in ("safe", "risky", "unsafe")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 352824413\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"some notes that I wrote about the model", "unknown format"),
        ((10**9).to_bytes(8, "little") + b"{}", "the limit is 100,000,000"),
        (safetensors_with({"w": {"dtype": "F32"}}), "not the JSON that safetensors writes"),
        (safetensors_with({"w": {"dtype": "F32", "shape": [9**9], "data_offsets": [0, 4]}}, bytes(4)), "does not fit"),
        (safetensors_with({"w": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}}, bytes(4)), "whole numbers"),
        (safetensors_with({"w": {"dtype": "I8", "shape": [4], "data_offsets": [0, 4]}}, bytes(4)), "w: integer"),
    ],
)
def test_the_message_names_the_file_and_the_cause(content, cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ns.NumstabError, match=cause) as error:
        ns.scan(tmp_path / "model.safetensors")
    assert "model.safetensors" in str(error.value)


def test_places_that_hold_nothing(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("cat.jpg", "x")
    cases = {tmp_path / "gone.pt": "does not exist", tmp_path: "holds no checkpoint", "": "No source"}
    for source, cause in (cases | {tmp_path / "photos.zip": "Unpack it first", 5: "no floating-point"}).items():
        with pytest.raises(ns.NumstabError, match=cause):
            ns.scan(source)


@pytest.mark.parametrize(
    ("limit", "name"),
    [("TENSORS", "m.safetensors"), ("UNPACKED_BYTES", "m.npz"), ("HEADER_BYTES", "m.pt"), ("HEADER_BYTES", "old.pth")],
)
def test_each_limit_refuses(limit, name, tmp_path, monkeypatch):
    WRITERS[name](tmp_path / name)
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(ns.NumstabError, match=f"{name}.*limit"):
        ns.scan(tmp_path / name)


def test_an_unreachable_hub_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ns.NumstabError, match="some/model is not a file or folder here, and it could not be fetched"):
        ns.scan("some/model")


def test_a_file_that_changes_while_open_is_not_misread(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(5000))
    tensor = open_source(tmp_path / "x.npy", ReadOptions()).tensor("x", None)
    np.save(tmp_path / "x.npy", np.ones(2))
    with pytest.raises(ns.NumstabError, match="has changed"):
        tensor.read(0, 5000)


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_any_range_of_any_layout_reads_as_numpy_flattens_it(shape, data):
    array = np.arange(np.prod(shape)).reshape(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    start = data.draw(st.integers(0, array.size - 1))
    stop = data.draw(st.integers(start + 1, array.size))
    assert flat_range(array, start, stop).tolist() == array.ravel()[start:stop].tolist()
