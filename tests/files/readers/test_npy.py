import ml_dtypes
import numpy as np
import pytest

import numstab_core as ns
from tests.files.reading import assert_holds, read

VALUES = np.random.default_rng(0).normal(size=(3, 4, 5))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dtype", ["<f8", ">f8", "<f4", ">f4", ">f2", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_type_byte_order_and_memory_order(save, dtype, order, tmp_path):
    values = VALUES.astype(dtype, order=order)
    with open(tmp_path / "arr_0.bin", "wb") as file:
        save(file, values)
    assert_holds(tmp_path / "arr_0.bin", {"arr_0": values})


def test_an_assumed_type_is_stated_and_can_be_chosen(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 2], ml_dtypes.float8_e4m3fnuz))
    assumed, chosen = ns.scan(tmp_path / "x.npy"), ns.scan(tmp_path / "x.npy", untyped="e4m3fnuz")
    assert "were read as fp8_e4m3." in assumed.evidence
    assert (assumed.table["max"][0], chosen.table["max"][0]) == (4, 2)


def test_other_arrays_in_an_archive_are_skipped(tmp_path):
    odd = {"ids": np.arange(3), "text": np.array(["a"]), "rows": np.zeros(2, "f4,i4")}
    np.savez(tmp_path / "x.npz", **odd, w=VALUES, scalar=np.float32(2))
    tensors, skipped = read(tmp_path / "x.npz")
    assert (list(tensors), list(skipped)) == (["w", "scalar"], list(odd))
    assert "int64" in skipped["ids"]
