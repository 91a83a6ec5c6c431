"""Ways of writing a model that must neither hide a failure nor look like one."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import numstab_core as ns
from tests.analyses.trace.test_failures import first, normal
from tests.models.failures import Chain


class With(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.net = function, nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))

    def forward(self, x):
        return self.function(self.net, x)


@pytest.mark.parametrize("recipe", ["cast", "autocast"])
@pytest.mark.parametrize(
    ("function", "backward"),
    [
        (lambda net, x: checkpoint(net, x, use_reentrant=False), True),
        (lambda net, x: checkpoint(net, x, use_reentrant=True), True),
        (lambda net, x: torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)[0], False),
        (lambda net, x: torch.sparse.mm(torch.eye(8, dtype=(y := net(x)).dtype).to_sparse(), y), False),
        (lambda net, x: torch.vmap(torch.tanh)(net(x)), False),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_they_are_safe(function, backward, recipe):
    run = ns.trace(With(function), normal(8, 16), "bf16", recipe, backward)
    assert run.verdict == "safe", run.findings


def test_inputs_inside_an_object_are_cast_and_left_alone():
    @dataclass
    class Sample:
        x: torch.Tensor

    sample = Sample(normal(8, 16))
    assert ns.trace(With(lambda net, sample: net(sample.x.mul_(2))), sample, backward=True).verdict == "safe"
    assert (sample.x.tolist(), sample.x.requires_grad) == (normal(8, 16).tolist(), False)


def test_a_loss_that_overflows_beside_healthy_logits():
    model = With(lambda net, x: {"logits": (z := net(x)), "loss": F.mse_loss(z, z + 200, reduction="sum")})
    assert ns.trace(model, normal(8, 16)).verdict == "unsafe"


def test_one_layer_whose_gradient_underflows():
    model = Chain(early=nn.Linear(16, 16), shrink=lambda x: x * 1e-4 * 1e-4 + 1, late=nn.Linear(16, 4))
    run = ns.trace(model, normal(8, 16), backward=True)
    assert (run.verdict, run.findings[0].kind) == ("risky", "underflow")


@pytest.mark.parametrize("training", [True, False])
def test_a_running_variance_that_overflows_in_the_cast_or_the_run(training):
    norm = nn.BatchNorm1d(16).train(training)
    norm.running_var.fill_(1 if training else 1e5)
    assert first(ns.trace(Chain(norm=norm), 3000 * normal(8, 16))) == ("norm", "overflow")


def decibels(reference, candidate):
    return float(10 * (reference.double().square().sum() / (reference - candidate).double().square().sum()).log10())


def test_an_output_beside_the_logits_cannot_overflow_unseen():
    model = With(lambda net, x: {"logits": net(x), "boxes": (net(x) + 12).exp()})
    assert ns.trace(model, normal(8, 16)).findings[0].op == "exp"
    assert not {(fix.kind, fix.format): fix.met for fix in ns.plan(model, normal(8, 16)).fixes}["cast", "fp16"]


@pytest.mark.parametrize("pack", [lambda *both: both, lambda large, small: {"logits": large / 300, "boxes": small}])
def test_a_small_output_cannot_be_lost_behind_a_large_one(pack):
    run = ns.trace(With(lambda net, x: pack(300 * net(x), (net(x) + 3e4) - 3e4)), normal(8, 16))
    assert (run.verdict, run.findings[0].op, run.details["output"]["sqnr_db"]) == ("unsafe", "add", 0)


@pytest.mark.parametrize("format", ["fp16", "bf16"])
@torch.no_grad()
def test_a_recurrence_is_rounded_at_every_step(format):
    torch.manual_seed(0)
    model, x = Chain(rnn=nn.GRU(8, 32), states=lambda both: both[0], head=nn.Linear(32, 8)), normal(1000, 2, 8) + 1
    model.rnn.bias_ih_l0[32:64] = 6  # a long memory
    run, dtype = ns.trace(model, x, format), {"fp16": torch.float16, "bf16": torch.bfloat16}[format]
    plain = decibels(model(x), model.to(dtype)(x.to(dtype)))
    assert run.details["output"]["sqnr_db"] == pytest.approx(plain, abs=2)
    assert run.table.set_index("op")["share"]["gru"] > 0.9


def test_padding_that_torchs_fast_path_would_zero_is_no_error():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    batches = [{"src": x, "src_key_padding_mask": padding} for x in normal(2, 2, 4, 8)]
    assert ns.plan(model, batches).held_out.sqnr_db > 60
    assert ns.check_gradients(model, batches[0], elements=20).verdict == "pass"
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_running_variance_that_overflows_is_the_one_cause():
    model = Chain(norm=nn.BatchNorm1d(16)).eval()
    model.norm.running_var.fill_(3e5)
    assert [(f.kind, f.op) for f in ns.trace(model, 550 * normal(64, 16)).findings] == [("overflow", "running_var")]


def test_the_stability_suite_measures_each_output_by_its_own_norm():
    report = ns.check_stability(With(lambda net, x: (1e5 * net(x), (net(x) + 1e8) - 1e8)), normal(8, 16))
    assert report.tests["precision"].metrics["max_relative_error"] == pytest.approx(1)


def test_an_overflow_between_the_products_of_one_einsum_is_seen():
    model, x = Chain(chain=lambda h: torch.einsum("ij,kj,kl->il", h * 300, h * 300, h / 1000)), 0.6 * normal(4, 16)
    assert not model(x.half()).isfinite().all()
    assert ns.trace(model, x).findings[0].op == "einsum"


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_masked_output_does_not_hide_the_error_of_the_rest(fill):
    model = With(lambda net, x: ((net(x) + 1e8) - 1e8 + 1e-3 * net(x)).masked_fill(torch.arange(4) == 3, fill))
    assert ns.trace(model, normal(8, 16), "bf16", reference="fp64").details["output"]["sqnr_db"] < 1
    assert ns.check_stability(model, normal(8, 16)).tests["precision"].metrics["max_relative_error"] > 0.99


@pytest.mark.parametrize("draw", [torch.randn_like, lambda h: torch.distributions.Normal(h, 1.0).rsample()])
def test_a_float64_reference_draws_the_same_noise(draw):
    model = With(lambda net, x: net(x + draw(x)))
    assert ns.trace(model, normal(8, 16), backward=True, reference="fp64").details["output"]["sqnr_db"] > 50
    assert ns.check_stability(model, normal(8, 16)).passed


def test_sound_layers_pass_the_stability_suite():
    torch.manual_seed(0)
    assert ns.check_stability(nn.Embedding(9, 4, sparse=True), torch.arange(9)).passed
    gated = With(lambda net, x: net(x) * net(x))
    for model in (gated, nn.Sequential(nn.Linear(16, 16, bias=False), nn.LayerNorm(16))):
        tests = ns.check_stability(model, normal(8, 16), mode="comprehensive").tests
        assert (tests["activations"].passed, tests["gradients"].passed) == (True, True)


def test_layers_that_no_gradient_reaches_are_counted():
    report = ns.check_stability(With(lambda net, x: net[2](net[0](x).detach())), normal(8, 16))
    assert report.tests["gradients"].metrics["unreached"] == 2  # the input and the first layer


@dataclass(slots=True)
class Slotted:
    y: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: SimpleNamespace(y=y, limit=float("inf")),
        Slotted,
        lambda y: torch.distributions.Normal(y, 1.0, validate_args=False),
        lambda y: y.detach().numpy(),
        lambda y: torch.complex(y.float(), y.float()),
        lambda y: float(y.detach().abs().max()),
        lambda y: {"logits": y / y, "gloss": y},
    ],
)
def test_an_overflow_is_seen_whatever_holds_it(wrap):
    def verdict(gain):
        return ns.trace(With(lambda net, x: (net(x), wrap(net(x) * gain))), normal(8, 16)).verdict

    assert (verdict(2), verdict(1e6)) == ("safe", "unsafe")


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: {"logits": net(x), "gloss": net(x) * 1e6},
        lambda net, x: {"logits": net(x), "aux_loss": net(x).abs().sum() * 1e6},
        lambda net, x: {"both": {"large": net(x) * 1000, "small": (net(x) + 3000) - 3000}},
        lambda net, x: {"kept": x[kept := x[:, 0] * 0 + 0.9999 < 1], "dropped": x[~kept]},
    ],
)
def test_no_output_hides_behind_another(function):
    assert ns.trace(With(function), normal(8, 16)).verdict == "unsafe"


def test_a_models_own_rounding_is_in_the_reference_too_and_gets_no_blame():
    model = Chain(first=nn.Linear(16, 16), own=lambda x: x.bfloat16().tanh().float())
    assert set(ns.trace(model, normal(8, 16)).table.query("share > 0")["module"]) == {"first"}


def test_complex_ops_have_rows_and_carry_the_error_on():
    def spectrum(x):
        return torch.stft(x.float(), 16, window=torch.ones(16), return_complex=True)

    model, x = Chain(gain=lambda x: x * 1.3, stft=spectrum, turn=lambda z: z * 1j, size=torch.abs), normal(2, 256)
    rows = ns.trace(model, x, "bf16").table.set_index("name")
    expected = decibels(*(torch.view_as_real(spectrum(each * 1.3)) for each in (x, x.bfloat16())))
    assert rows["sqnr_db"][["stft.stft", "turn.mul"]].tolist() == pytest.approx([expected] * 2, abs=0.05)
    assert rows["bits_in"]["size.abs"] == rows["bits"]["turn.mul"]


def test_an_op_that_cannot_be_measured_is_named():
    run = ns.trace(With(lambda net, x: torch.vmap(torch.tanh)(net(x))), normal(8, 16))
    assert [entry.name for entry in run.skipped] == ["tanh in the model itself"]
    assert "1 op could not be measured, such as tanh" in run.evidence


def test_a_failure_to_measure_is_never_safe(monkeypatch):
    monkeypatch.setattr("numstab_core.backends.torch.interception.op_tracer.absorbed_share", None)
    run = ns.trace(With(lambda net, x: net(x) + 1), normal(8, 16))
    assert (run.verdict, run.findings[0].kind, run.skipped[0].name[:3]) == ("risky", "unread", "add")
