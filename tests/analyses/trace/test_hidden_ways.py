"""Ways in which a model's code can slip past a copy or a watcher. Plain torch, on a new model, gives the truth."""

import copy
import warnings
from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn

import numstab_core as ns

X = torch.randn(16, 64, generator=torch.Generator().manual_seed(1))


class Wrapping(nn.Module):
    """A layer, and a function that says what to do with it. With a large bias, fp16 flattens its values."""

    def __init__(self, function, bias=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function, self.features = nn.Linear(64, 64), function, {}
        self.layer.bias.data += bias

    def forward(self, x):
        return self.function(self, x)


def normed(x):
    return nn.functional.layer_norm(x, (64,))


def sqnr_in(dtype, make, x=X):
    expected = make()(x).detach()
    error = make().to(dtype)(x.to(dtype)).detach().float() - expected
    return 10 * (expected.square().sum() / error.square().sum()).log10().item()


def with_closure():
    model = Wrapping(lambda _, x: normed(model.layer(x.to(model.layer.weight.dtype))), bias=3000)
    return model


def with_default():
    model = Wrapping(None, bias=3000)
    model.function = lambda _, x, layer=model.layer: normed(layer(x.to(layer.weight.dtype)))
    return model


def with_hook_that_has_run():
    model = Wrapping(lambda self, x: normed(self.features[self.layer(x).shape].to(x.dtype)), bias=3000)
    model.layer.register_forward_hook(lambda _, __, output: model.features.update({output.shape: output.detach()}))
    model(X)
    return model


def with_patched_forward(bind):
    model = Wrapping(lambda self, x: normed(self.layer(x)), bias=3000)
    old = model.layer.forward
    model.layer.forward = bind(lambda _, x: old(x), model.layer)
    return model


REFERRING_TO_ITSELF = {
    "a closure": with_closure,
    "a default argument": with_default,
    "a hook that keeps features": with_hook_that_has_run,
    "a method that was patched": partial(with_patched_forward, MethodType),
    "a partial": partial(with_patched_forward, partial),
    "a copy made as it runs": lambda: Wrapping(lambda self, x: normed(copy.deepcopy(self.layer)(x)), bias=3000),
}


@pytest.mark.parametrize("way", REFERRING_TO_ITSELF)
def test_a_function_that_refers_to_the_model_is_cast_with_it(way):
    make = REFERRING_TO_ITSELF[way]
    run = ns.trace(make(), X)
    assert run.verdict == "unsafe"
    assert run.details["output"]["sqnr_db"] == pytest.approx(sqnr_in(torch.float16, make), abs=1)


def test_a_hook_that_keeps_features_leaves_the_callers_alone():
    model = with_hook_that_has_run()
    (before,) = model.features.values()
    ns.trace(model, X)
    assert next(iter(model.features.values())) is before


def test_a_cache_outside_the_model_leaves_a_check_open_and_a_constant_there_does_not():
    def make(cache):
        def cached(self, x):
            if not cache:
                cache["table"] = torch.arange(5000, 5064, dtype=x.dtype).sin()
            return self.layer(x) + cache["table"].to(x.dtype)

        return Wrapping(cached)

    assert sqnr_in(torch.float16, lambda: make({})) < 10
    run = ns.trace(make({}), X)
    assert (run.verdict, run.checks[2].status) == ("risky", "open")
    assert "cache" in run.checks[2].text
    assert ns.trace(make({"table": torch.ones(64)}), X).verdict == "safe"


def there_and_back(x: torch.Tensor):
    return x * 2e4 / 2e4


def scripted():
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        function = torch.jit.script(there_and_back)
    return lambda hidden: function(hidden)


def in_a_view(view_of, hidden):
    view_of(hidden).mul_(2e4).div_(2e4)
    return hidden


NEAR_THE_LIMIT = {
    "in a slice": lambda: partial(in_a_view, lambda hidden: hidden[:, :32]),
    "in a transposed view": lambda: partial(in_a_view, lambda hidden: hidden.T[:32]),
    "in a scripted function": scripted,
}


@pytest.mark.parametrize("way", NEAR_THE_LIMIT)
def test_a_peak_near_the_limit_is_seen(way):
    step = NEAR_THE_LIMIT[way]()
    model = Wrapping(lambda self, x: step(self.layer(x)))
    assert not copy.deepcopy(model).half()(2 * X.half()).isfinite().all()
    assert "headroom" in {finding.kind for finding in ns.trace(model, X).findings}


def test_a_write_to_a_layers_result_leaves_the_layer_its_blame():
    """With a bias and three axes, that result is a view."""
    model = Wrapping(lambda self, x: normed(self.layer(x).relu_()), bias=3000)
    table = ns.trace(model, X.view(2, 8, 64)).table
    assert table.set_index("op")["share"]["linear"] > 0.9


@pytest.mark.parametrize("width", [64, 512])
def test_a_weight_that_autocast_makes_infinite_is_found_though_relu_hides_it(width):
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU())
    model[0].weight.data[5, 7] = -1e5
    x = torch.rand(16, width) / 100 + 0.01
    assert not copy.deepcopy(model).half()(torch.zeros(width).half()).isfinite().all()
    assert ns.trace(model, x, recipe="autocast").verdict == "unsafe"


@pytest.mark.parametrize("batches", [1, 6])
@pytest.mark.parametrize(("frequency", "verdict"), [(1.0, "risky"), (1e-3, "safe")])
def test_positions_in_bf16_are_tried_on_a_longer_input(frequency, verdict, batches):
    def with_positions(self, x):
        return self.layer(x) + (torch.arange(x.shape[1], dtype=x.dtype) * frequency).sin()[:, None]

    make = partial(Wrapping, with_positions)
    assert (sqnr_in(torch.bfloat16, make, torch.randn(1, 512, 64)) > 25) == (verdict == "safe")
    inputs = list(torch.randn(batches, 2, 200, 64))
    assert ns.trace(make(), inputs, "bf16").verdict == verdict
    assert ns.diff(make(), make(), inputs, format="bf16").verdict == verdict


def test_an_op_that_overflows_at_just_four_times_the_length_is_on_course_to():
    def with_decay(self, x):
        hidden = self.layer(x)
        decay = torch.full_like(hidden, 0.9375).cumprod(1)
        return (hidden / decay).cumsum(1) * decay

    model = Wrapping(with_decay)
    assert not copy.deepcopy(model).half()(torch.randn(2, 250, 64).half()).isfinite().all()
    assert "growth" in {finding.kind for finding in ns.trace(model, torch.randn(2, 64, 64)).findings}
