import contextlib
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions, flat_range
from tests.files import writers
from tests.files.reading import assert_holds

WRITERS = writers.WRITERS | {"m.npy": lambda path: np.save(path, writers.WEIGHT)}


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    WRITERS[request.param](path := tmp_path_factory.mktemp("files") / request.param)
    return path, path.read_bytes()


def safetensors_with(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_a_file_cut_anywhere_is_refused_by_name_unless_every_value_is_there(written):
    path, whole = written
    for size in (*range(1, len(whole), 7), len(whole) - 1):
        path.write_bytes(whole[:size])
        if path.suffix in (".onnx", ".gguf") and size > len(whole) - 32:  # padding, and the opset
            with contextlib.suppress(ns.NumstabError):
                assert_holds(path, writers.ARRAYS)
        else:
            with pytest.raises(ns.NumstabError, match=f"{path.name} is .*(cut off|unknown format)"):
                ns.scan(path)


@pytest.fixture(scope="module", params=WRITERS | writers.OTHER_WRITERS)
def any_file(request, tmp_path_factory):
    (WRITERS | writers.OTHER_WRITERS)[request.param](path := tmp_path_factory.mktemp("files") / request.param)
    return path, path.read_bytes(), ns.scan(path).coverage.measured


def test_a_cut_file_is_never_safe_with_fewer_values(any_file):
    path, whole, values = any_file
    for size in range(1, len(whole), max(len(whole) // 60, 1)):
        path.write_bytes(whole[:size])
        with contextlib.suppress(ns.NumstabError):
            run = ns.scan(path)
            assert run.coverage.measured == values or run.verdict != "safe"


@settings(max_examples=100)
@given(changes=st.lists(st.tuples(st.integers(0, 1 << 16), st.integers(0, 255)), min_size=1, max_size=3))
def test_an_altered_file_gives_a_result_or_a_clear_error(any_file, changes):
    path, content = any_file[0], bytearray(any_file[1])
    for place, byte in changes:
        content[place % len(content)] = byte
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
    for source, cause in (cases | {tmp_path / "photos.zip": "holds no checkpoint", 5: "no floating-point"}).items():
        with pytest.raises(ns.NumstabError, match=cause):
            ns.scan(source)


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
