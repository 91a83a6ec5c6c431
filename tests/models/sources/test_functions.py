"""Functions as models, DataLoaders as inputs, and models of other frameworks."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import numstab_core as ns

X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
LARGE = torch.full((8,), 1e5)  # past fp16's largest value


def test_a_function_is_traced():
    assert ns.trace(torch.tanh, X).verdict == "safe"
    assert ns.trace(lambda x: (x * 300).square().sqrt(), X).verdict == "unsafe"


def test_what_it_names_is_cast_with_it_and_left_alone():
    layer = nn.Linear(8, 8)
    assert ns.trace(lambda x: layer(x).tanh(), X).verdict == "safe"
    assert ns.trace(lambda x: x * LARGE / LARGE, X).verdict == "unsafe"
    assert (layer.weight.dtype, LARGE.dtype) == (torch.float32, torch.float32)


def test_so_is_the_module_of_a_method():
    class Encoder(nn.Linear):
        def encode(self, x):
            return x @ self.weight + self.bias

    assert ns.trace(Encoder(8, 8).encode, X).verdict == "safe"


def test_a_tensor_that_no_cast_would_reach_is_refused():
    hidden = {"scale": LARGE}

    def scaled(x):
        return x * hidden["scale"] / hidden["scale"]

    with pytest.raises(ns.NumstabError, match=r"gives mul a tensor of shape \[8\]"):
        ns.trace(scaled, X)
    with pytest.raises(ns.NumstabError, match="cannot cast that"):
        ns.diff(nn.Identity(), scaled, X, format="fp16")


class Scaled(nn.Module):
    def forward(self, x, scale=1.0):
        return x * scale


def test_a_label_is_left_out_and_an_item_that_could_be_an_argument_is_named():
    loader = DataLoader(TensorDataset(X, LARGE.expand(64, 8)), batch_size=16)
    assert ns.trace(lambda x: x * 2, loader).verdict == "safe"
    run = ns.trace(Scaled(), loader)
    assert (run.verdict, "a label or the argument scale" in str(run)) == ("risky", True)
    assert ns.trace(lambda x, scale: x * scale, loader).verdict == "unsafe"


def test_a_dict_gives_the_arguments_that_it_names():
    assert ns.trace(Scaled(), DataLoader([{"x": x, "label": 1} for x in X], 16)).verdict == "safe"
    assert ns.trace(Scaled(), DataLoader([{"x": x, "scale": LARGE} for x in X], 16)).verdict == "unsafe"
    with pytest.raises(ns.NumstabError, match="gives image, but the model's arguments are x and scale"):
        ns.trace(Scaled(), DataLoader([{"image": x} for x in X], 16))


def test_an_endless_loader_is_cut_and_the_result_says_so():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(X)

    run = ns.trace(Scaled(), DataLoader(Endless(), batch_size=3))
    assert "only the first 64 batches" in run.evidence
    assert "It ran on 64 inputs" in str(run)


@pytest.mark.parametrize(("package", "way"), [("flax.linen.module", "jax2onnx"), ("keras.src.models", "tf2onnx")])
def test_a_model_of_another_framework_is_told_the_way(package, way):
    model = type("Mine", (type("Base", (), {"__module__": package}),), {})()
    for given in (model, lambda x: model(x)):
        with pytest.raises(ns.NumstabError, match=f"{way}.*numstab compare"):
            ns.trace(given, X)


def test_so_is_its_file(tmp_path):
    (tmp_path / "model.keras").touch()
    with pytest.raises(ns.NumstabError, match="holds a Keras"):
        ns.trace(tmp_path / "model.keras")


@pytest.mark.parametrize("gain", [1, 300])
def test_a_fix_is_applied_to_the_function_itself(gain):
    layer, matrix = nn.Linear(8, 8), torch.randn(8, 8)

    def root_mean_square(x):
        return (gain * layer(x @ matrix)).pow(2).mean(-1).sqrt()

    expected = root_mean_square(X)
    plan = ns.plan(root_mean_square, list(X.split(16)))
    code = {}
    exec(plan.code, code)  # noqa: S102
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    torch.testing.assert_close(code["apply"](root_mean_square)(X).float(), expected, rtol=0.01, atol=0)
    assert layer.weight.dtype == torch.float16
