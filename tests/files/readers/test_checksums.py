"""A container's own checksums are verified, so damaged values never get a verdict."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from pyarrow import parquet

import numstab_core as ns
from tests.models.tiny import FOR_TEXT, saved

VALUES = np.linspace(1, 2, 4096, dtype=np.float32).reshape(64, 64)
SMALL = {f"small.{n}": VALUES[0] + 9 * n for n in range(1, 20)}  # which are read as one stack


def flip_a_bit(path, marker):
    content = bytearray(path.read_bytes())
    content[content.index(marker)] ^= 1
    path.write_bytes(content)


WRITERS = {
    "x.npz": lambda path: np.savez(path, w=VALUES),
    "many.npz": lambda path: np.savez(path, **SMALL | {"small.7": VALUES[40]}),
    "integers.npz": lambda path: np.savez(path, w=np.ones(3), ids=VALUES.view(np.int32)),
    "x.pt": lambda path: torch.save({"w": torch.tensor(VALUES).T}, path),
    "x.parquet": lambda path: parquet.write_table(
        pa.table({"w": VALUES.ravel()}), path, compression="none", write_page_checksum=True
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_one_flipped_bit_stops_a_scan_a_comparison_and_a_conversion(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    assert ns.scan(path, "fp32").verdict == "safe"
    flip_a_bit(path, VALUES[40].tobytes())
    for work in (ns.scan, lambda path: ns.compare(path, path), lambda path: ns.convert(path, tmp_path / "out")):
        with pytest.raises(ns.NumstabError, match=f"{name} is cut off or damaged"):
            work(path)
    assert not (tmp_path / "out").exists()


def test_whatever_numpy_refuses_is_refused(tmp_path):
    np.savez(path := tmp_path / "x.npz", a=VALUES[0, :8], b=VALUES[1, :8])
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
        try:
            with path.open("rb") as file:
                dict(np.load(file))
        except Exception:
            refused += 1
            with pytest.raises(ns.NumstabError):
                ns.scan(path, "bf16")
    assert refused > len(whole) / 2


def test_a_checkpoint_that_torch_saved_without_checksums_opens(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        WRITERS["x.pt"](tmp_path / "x.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert ns.scan(tmp_path / "x.pt", "bf16").table["max"].item() == 2


def test_a_damaged_model_is_not_run(tmp_path):
    model = saved(tmp_path, transformers.BertModel, **FOR_TEXT)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    flip_a_bit(tmp_path / "pytorch_model.bin", model.pooler.dense.weight.numpy().tobytes())
    with pytest.raises(ns.NumstabError, match="does not match its checksum"):
        ns.trace(tmp_path, "a b")
