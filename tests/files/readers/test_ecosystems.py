"""Files from other ecosystems read as what their own writers were given."""

import os
import shutil
import subprocess
import sys
import warnings
import zipfile

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import numstab_core as ns
from tests.files import writers
from tests.files.reading import assert_any_range_reads, assert_holds, read, sample
from tests.files.writers import ARRAYS, BIAS, WEIGHT, WRITERS


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_reads_the_same_alone_in_a_folder_and_in_a_zip(name, tmp_path):
    (folder := tmp_path / "dumps").mkdir()
    WRITERS[name](folder / name)
    (folder / "README.txt").write_text("Dumps from step 3.")
    for source in (folder / name, folder, shutil.make_archive(tmp_path / "all", "zip", tmp_path, "dumps")):
        assert_holds(source, ARRAYS)
    assert_any_range_reads(folder, "fc.weight", WEIGHT)
    ns.convert(folder, tmp_path / "out", "fp32")
    assert_holds(tmp_path / "out", ARRAYS)


@pytest.mark.parametrize(
    ("name", "module"), [("m.gguf", "gguf"), ("m.onnx", "onnx"), ("m.h5", "h5py"), ("m.msgpack", "msgpack")]
)
def test_a_missing_library_gives_the_install_command(name, module, tmp_path, monkeypatch):
    WRITERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ns.NumstabError, match=f"pip install {module}"):
        ns.scan(tmp_path / name)


def test_onnx_constants_subgraphs_and_typed_fields(tmp_path):
    typed = onnx.helper.make_tensor("inner", onnx.TensorProto.BFLOAT16, [2], [1.5, -2])
    branch = onnx.helper.make_graph([], "b", [], [], [typed])
    nodes = [
        onnx.helper.make_node("Constant", [], ["folded"], value=onnx.numpy_helper.from_array(WEIGHT)),
        onnx.helper.make_node("Constant", [], ["two"], value=onnx.numpy_helper.from_array(np.float32(2))),
        onnx.helper.make_node("Loop", [], [], body=branch),
    ]
    writers.onnx_file(tmp_path / "m.onnx", nodes)
    assert_holds(tmp_path / "m.onnx", ARRAYS | {"folded": WEIGHT, "two": np.array(2.0), "inner": np.float32([1.5, -2])})


def test_onnx_external_data_is_read_from_its_folder_and_nowhere_else(tmp_path):
    (folder := tmp_path / "model").mkdir()
    writers.onnx_file(path := folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    for source in (path, folder, list(folder.iterdir())):
        assert_holds(source, ARRAYS)
    (folder / "weights.bin").rename(outside := tmp_path / "weights.bin")
    with pytest.raises(ns.NumstabError, match=r"weights\.bin is missing"):
        ns.scan(path)
    (folder / "link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ns.NumstabError, match="outside its folder"):
            ns.scan(path)


def test_hdf5_follows_nothing_into_another_file(tmp_path):
    writers.hdf5_file(other := tmp_path / "other.h5")
    WEIGHT.tofile(tmp_path / "raw")
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["own"], file["scalar"], file["text"] = BIAS, 0.5, "words"
        file["link"], file["soft"] = h5py.ExternalLink(other, "fc/bias"), h5py.SoftLink("/link")
        file.create_dataset("raw", (3,), "f4", external=[(tmp_path / "raw", 0, 12)])
        (layout := h5py.VirtualLayout((3,), "f2"))[:] = h5py.VirtualSource(other, "fc/bias", (3,))
        file.create_virtual_dataset("virtual", layout)
    assert_holds(tmp_path / "m.h5", {"own": BIAS, "scalar": np.array(0.5)})
    assert {name for name, why in read(tmp_path / "m.h5")[1].items() if "another file" in why} == {
        "link",
        "raw",
        "virtual",
    }


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_keras_weights_in_bf16(name, tmp_path):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(32, use_bias=False, dtype="bfloat16")])
    model.set_weights([weight := WEIGHT.astype(ml_dtypes.bfloat16)])
    (model.save if name == "m.keras" else model.save_weights)(tmp_path / name)
    assert_holds(tmp_path / name, {"layers.dense.vars.0": weight})


def test_flax_arrays_that_were_split_for_their_size(tmp_path, monkeypatch):
    monkeypatch.setattr("flax.serialization.MAX_CHUNK_SIZE", 100)
    writers.flax_file(path := tmp_path / "checkpoint_7")
    assert_holds(path, ARRAYS)
    assert_any_range_reads(path, "fc.weight", WEIGHT)


def test_polygraphy_names_runners_and_iterations_and_holds_activations(tmp_path):
    writers.polygraphy_file(path := tmp_path / "o.json", ("trt", "ort"), 2)
    assert_holds(path, {f"{r}/{i}/{name}": x for r in ("trt", "ort") for i in (0, 1) for name, x in ARRAYS.items()})
    assert set(ns.scan(path).table["role"]) == {"activation"}


def test_a_frozen_torchscript_model_has_its_weights_as_constants(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = torch.nn.Linear(32, 3, bias=False).eval()
        torch.jit.save(torch.jit.freeze(torch.jit.trace(model, torch.ones(1, 32))), tmp_path / "m.pt")
    assert_holds(tmp_path / "m.pt", {"constants.0": model.weight})


_RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=int(sys.argv[1]), world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), torch.load(f"{sys.argv[2]}/whole.pt")
ways = {"rows": Shard(0), "columns": Shard(1), "last": Shard(2), "copied": Replicate()}
state = {name: distribute_tensor(whole, mesh, [way]) for name, way in ways.items()}
checkpoint.save(state | {"one": torch.tensor(0.5)}, checkpoint_id=f"{sys.argv[2]}/saved")
dist.destroy_process_group()
"""


def test_a_tensor_split_over_ranks_is_one_tensor(tmp_path):
    torch.save(whole := sample(5, 7, 3), tmp_path / "whole.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", _RANK, str(r), tmp_path], env=environment) for r in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    names = ("rows", "columns", "last", "copied")
    assert_holds(saved := tmp_path / "saved", dict.fromkeys(names, whole) | {"one": torch.tensor(0.5)})
    for name in names:
        assert_any_range_reads(saved, name, whole.numpy())
    for missing in ("__1_0.distcp", ".metadata"):
        (saved / missing).unlink()
        with pytest.raises(ns.NumstabError, match=f"{missing} is missing"):
            ns.scan(saved)


def test_a_zip_keeps_the_steps_of_a_run_and_unpacks_nothing_outside(tmp_path):
    for step in (2, 10):
        (folder := tmp_path / "run" / f"step-{step}").mkdir(parents=True)
        np.save(folder / "a.npy", WEIGHT)
        np.savetxt(folder / "b.txt", WEIGHT)
    table = ns.scan(path := shutil.make_archive(tmp_path / "run", "zip", tmp_path / "run"), "fp16").table
    assert table[["step", "name"]].to_numpy().tolist() == [[2, "a"], [2, "b"], [10, "a"], [10, "b"]]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../c.csv", "1")
    with pytest.raises(ns.NumstabError, match="outside its folder"):
        ns.scan(path)


def test_logs_and_other_frameworks_copies_beside_a_model_are_left_out(tmp_path):
    for name, kind in (("pytorch_model.bin", "m.pt"), ("tf_model.h5", "m.h5"), ("flax_model.msgpack", "m.msgpack")):
        WRITERS[kind](tmp_path / name)
    (tmp_path / "metrics.csv").write_text("step,loss\n1,nan\n")
    assert_holds(tmp_path, ARRAYS)
    assert {entry.name for entry in ns.scan(tmp_path).skipped} == {"tf_model.h5", "flax_model.msgpack", "metrics.csv"}
