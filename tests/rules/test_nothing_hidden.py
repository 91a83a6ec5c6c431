"""Values that are easy to pass over. Each source here holds one that overflows fp16."""

import array
import pickle

import bitsandbytes
import jax.numpy as jnp
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
import torch
from safetensors.numpy import save_file

import numstab_core as ns
from tests.files.writers import onnx_file

SOUND = np.random.default_rng(0).normal(size=(8, 8)).astype("f4")
LARGE = np.float32([1e6, 1, 2])


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (jnp.array, "unsafe"),
        (lambda values: array.array("f", values), "risky"),
        (pa.array, "risky"),
        (lambda values: pd.DataFrame({"a": values}, dtype="float32[pyarrow]"), "risky"),
        (lambda values: pd.DataFrame({"a": ["text"], "b": [0.5]}), "safe"),
    ],
)
def test_other_libraries_arrays_in_a_pickle(make, verdict, protocol, tmp_path):
    (tmp_path / "m.pkl").write_bytes(
        pickle.dumps({"first": make(LARGE / 1e6), "w": SOUND, "last": make(LARGE)}, protocol)
    )
    assert ns.scan(tmp_path / "m.pkl", "fp16").verdict == verdict


@pytest.mark.parametrize("name", ["model.pt", "model.ema.pt", "model.ckpt", "model.ema.safetensors"])
def test_a_file_is_not_taken_for_a_copy_by_its_stem(name, tmp_path):
    save_file({"fc.weight": SOUND}, tmp_path / "model.safetensors")
    save = save_file if name.endswith("safetensors") else torch.save
    save({"fc.weight": LARGE}, tmp_path / name)
    assert ns.scan(tmp_path, "fp16").verdict == "unsafe"


@pytest.mark.parametrize("beside", ["x", "fc.weight"])
@pytest.mark.parametrize("name", ["per_token_loss", "attn_score", "loss.grad", "loss_weights"])
def test_a_loss_or_a_score_outside_a_training_checkpoint_is_a_value(name, beside):
    assert ns.scan({beside: SOUND, name: LARGE}, "fp16").verdict == "unsafe"
    assert ns.compare({beside: SOUND, name: LARGE}, {beside: SOUND, name: LARGE * np.nan}).verdict == "unsafe"


def test_weights_in_the_attributes_of_an_onnx_node(tmp_path):
    node = onnx.helper.make_node("LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=LARGE.tolist())
    onnx_file(tmp_path / "m.onnx", [node])
    assert ns.scan(tmp_path / "m.onnx", "fp16").findings[0].name == "y.coefficients"


@pytest.mark.parametrize("text", ["x=70000.5 0.5\nx=0.5 0.2", "layer0: 1e6 0.5\n0.5 0.3\n0.1 0.2"])
def test_a_value_never_passes_for_a_label(text, tmp_path):
    (tmp_path / "x.txt").write_text(text)
    with pytest.raises(ns.NumstabError, match="on line 1 is not a number"):
        ns.scan(tmp_path / "x.txt")


def test_packed_bytes_in_a_whole_saved_module_are_not_read_as_bf16(tmp_path):
    layer = bitsandbytes.nn.Linear4bit(64, 32, quant_type="nf4", quant_storage=torch.bfloat16).to("cpu")
    torch.save(layer, tmp_path / "m.pt")
    run = ns.scan(tmp_path / "m.pt", "fp16")
    assert (run.verdict, "weight" in set(run.table["name"])) == ("risky", False)


def test_a_conversion_names_what_it_erased_and_is_compared_with_the_model_itself(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text("{}")
    for name, factor in (("model", 1), ("ema", 1.1)):
        tensors = {"model.fc.weight": SOUND * factor, "head.weight": SOUND * 1e-9 * factor}
        save_file(tensors, source / f"{name}.safetensors")
    assert "became zero in: head.weight." in " ".join(ns.convert(source, tmp_path / "half", "fp16").notes)
    compared = ns.compare(source, tmp_path / "half").table["name"]
    assert set(compared) == {"model/model.fc.weight", "model/head.weight"}
