"""Files as people really save them open whole, and what is not read holds the verdict back."""

import gzip
import io
import pickle
import struct
import tarfile

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import numstab_core as ns
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from tests.files.reading import assert_holds, read, sample
from tests.files.writers import gguf_file

WEIGHT = sample(6, 5).numpy()


def torch_bytes(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def only_values(source):
    (values,) = read(source)[0].values()
    return values


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_numpy(tmp_path, protocol):
    arrays = {"c": WEIGHT, "fortran": np.asfortranarray(WEIGHT), "big": WEIGHT.astype(">f8")}
    (path := tmp_path / "x.pkl").write_bytes(pickle.dumps(arrays, protocol))
    assert_holds(path, arrays)


def test_a_dict_given_to_np_save(tmp_path):
    np.save(path := tmp_path / "x.npy", {"w": WEIGHT, "inner": {"b": WEIGHT[0]}})
    assert_holds(path, {"w": WEIGHT, "inner.b": WEIGHT[0]})


def test_a_pickle_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (path := tmp_path / "x.pkl").write_bytes(pickle.dumps({"w": WEIGHT, "trap": Trap()}))
    assert_holds(path, {"w": WEIGHT})
    assert not (tmp_path / "made").exists()


def test_the_second_array_saved_into_one_file_counts(tmp_path):
    with (path := tmp_path / "x.npy").open("wb") as file:
        np.save(file, WEIGHT)
        np.save(file, WEIGHT * 1e6)
    assert ns.scan(path, "fp16").verdict == "unsafe"


def test_every_file_of_a_folder_is_read(tmp_path):
    torch.save({"a": torch.tensor(WEIGHT)}, tmp_path / "a.pt")
    (tmp_path / "b.pkl").write_bytes(pickle.dumps({"b": 2 * WEIGHT}))
    (tmp_path / "c.pt.gz").write_bytes(gzip.compress(torch_bytes({"c": torch.tensor(4 * WEIGHT)})))
    assert sorted(values[0, 0] / WEIGHT[0, 0] for values in read(tmp_path)[0].values()) == [1, 2, 4]
    assert ns.scan(tmp_path, "bf16").verdict == "safe"
    (tmp_path / "d.weights").write_bytes(np.tile(WEIGHT, 100).tobytes())
    assert ns.scan(tmp_path, "bf16").verdict == "risky"


@pytest.mark.parametrize(("name", "mode"), [("m.tar", "w"), ("m.tar.gz", "w:gz"), ("m.nemo", "w"), ("m.nemo", "w:gz")])
def test_tar(tmp_path, name, mode):
    torch.save({"w": torch.tensor(WEIGHT)}, tmp_path / "model_weights.ckpt")
    with tarfile.open(tmp_path / name, mode) as archive:
        archive.add(tmp_path / "model_weights.ckpt", "./model_weights.ckpt")
    assert_holds(tmp_path / name, {"w": WEIGHT})


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_arrow_tables(tmp_path, kind):
    table = pd.DataFrame({"x": WEIGHT[:, 0], "embedding": list(WEIGHT), "label": list("abcdef")})
    getattr(table, f"to_{kind}")(path := tmp_path / f"t.{kind}")
    assert_holds(path, {"x": WEIGHT[:, 0], "embedding": WEIGHT})


def test_hdf5_with_a_user_block(tmp_path):
    with h5py.File(path := tmp_path / "m.h5", "w", userblock_size=1024) as file:
        file["w"] = WEIGHT
    assert_holds(path, {"w": WEIGHT})


def test_keras_shards_are_one_model(tmp_path):
    for index in range(2):
        with h5py.File(tmp_path / f"model_{index:05}.weights.h5", "w") as file:
            file[f"layers/dense_{index}/vars/0"] = WEIGHT
    assert len(read(tmp_path)[0]) == 2


def test_a_wrapper_subclass_in_memory():
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, function, _types, args=(), kwargs=None):
            args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
            return function(*args, **kwargs)

    assert_holds({"w": Wrapper(torch.tensor(WEIGHT))}, {"w": WEIGHT})


def test_raw_bytes_say_what_they_lack(tmp_path):
    np.tile(WEIGHT, 10).tofile(tmp_path / "x.bin")
    with pytest.raises(ns.NumstabError, match="shape"):
        ns.scan(tmp_path / "x.bin")


def test_a_gguf_type_newer_than_the_library_is_not_called_damage(tmp_path):
    gguf_file(path := tmp_path / "m.gguf", {"w": WEIGHT})
    header = struct.pack("<IQQ", 2, 5, 6)
    path.write_bytes(path.read_bytes().replace(header + bytes(4), header + struct.pack("<I", 77)))
    with pytest.raises(ns.NumstabError, match="not supported"):
        ns.scan(path)


def test_a_file_that_is_overwritten_while_it_is_read(tmp_path):
    torch.save({"w": sample(512, 512)}, path := tmp_path / "last.ckpt")
    tensor = open_source(path, ReadOptions()).tensor("w", None)
    path.write_bytes(b"")
    with pytest.raises(ns.NumstabError, match=r"last\.ckpt"):
        tensor.read(0, tensor.size)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-nan(ind)", np.nan),
        ("1.#INF", np.inf),
        ("∞", np.inf),
        ("1.0D+05", 1e5),
        ("tensor(70000.)", 7e4),
    ],
)
def test_a_first_value_is_never_taken_for_a_title_or_an_index(tmp_path, text, value):
    (path := tmp_path / "x.csv").write_text(f"{text}\n1.5\n2.5\n")
    np.testing.assert_array_equal(only_values(path).ravel(), [value, 1.5, 2.5])
    path.write_text(f"{text},1.5\n{text},2.5\n")
    np.testing.assert_array_equal(only_values(path), [[value, 1.5], [value, 2.5]])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (str(np.array([[1.5, 2], [3, 4]])), [1.5, 2, 3, 4]),
        (repr(np.float32([[1.5, 2], [3, 4]])), [1.5, 2, 3, 4]),
        (repr(torch.tensor([1.5, 2], requires_grad=True) * 2), [3, 4]),
        ("loss\n1.5\n2.5\n", [1.5, 2.5]),
        ("loss\n1,5\n2,5\n", [1.5, 2.5]),
        ("1.234,5;2\n2.345,5;3\n", [1234.5, 2, 2345.5, 3]),
        ("1.5,nan\n2.5,nan\n", [1.5, np.nan, 2.5, np.nan]),
    ],
)
def test_text_as_it_is_printed_or_typed(tmp_path, text, values):
    (path := tmp_path / "x.csv").write_text(text)
    np.testing.assert_array_equal(only_values(path).ravel(), values)
