import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.numerics.formats import FORMATS, FP64, format_of
from numstab_core.numerics.measures import cast_measures, value_measures
from numstab_core.results.table import from_rows
from numstab_core.training.recording.measuring.on_device import reduce_on_device
from tests.oracle import check_rows
from tests.training.loops import Net, kinds, rows_of, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.numstab"


@pytest.mark.parametrize(("scaled", "parts", "checkpointed"), [(False, 1, False), (True, 3, False), (True, 2, True)])
def test_training_is_bit_identical(path, scaled, parts, checkpointed):
    results = []
    for where in (None, path):
        scaler = torch.amp.GradScaler("cpu", 2.0**17) if scaled else None
        model, losses = train(where, 12, Net(checkpointed), scaler, parts, every=2, optimizer_state=True)
        results.append((losses, [p.tolist() for p in model.parameters()], torch.get_rng_state().tolist()))
    assert results[0] == results[1]
    run = ns.load(path)
    assert run.details["curves"]["loss"] == losses
    assert rows_of(run, "second.output")["count"].unique().tolist() == [4 * 16 * parts]
    assert rows_of(run, "second.output.grad")["count"].unique().tolist() == [4 * 16 * parts]
    assert set(run.table["role"]) == {"weight", "activation", "gradient", "optimizer"}


def test_rows_and_curves_are_those_of_the_unscaled_unclipped_tensors(path):
    model, scaler, x = Net().eval(), torch.amp.GradScaler("cpu", 1024.0), torch.randn(4, 8)
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.25)
    plain(x).sum().backward()
    with ns.record(model, path, optimizer=optimizer) as recorder:
        scaler.scale(loss := model(x).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        recorder.step(loss)
    run = ns.load(path)
    check_rows(rows_of(run, "first.weight.grad"), plain.first.weight.grad.numpy())
    check_rows(rows_of(run, "first.output"), plain.first(x).detach().numpy())
    check_rows(rows_of(run, "first.weight"), model.first.weight.detach().numpy())
    check_rows(rows_of(run, "head.output.grad"), np.ones(4))
    norm = float(nn.utils.get_total_norm([p.grad for p in plain.parameters()]))
    curves = run.details["curves"]
    assert (curves["loss_scale"], curves["learning_rate"], curves["grad_norm"]) == (
        [1024],
        [0.25],
        [pytest.approx(norm)],
    )


def test_filters_choose_the_rows_and_every_the_steps(path):
    train(path, 7, every=3, include=["first", "head"], exclude="*.bias")
    table = ns.load(path).table
    assert sorted(table["step"].unique()) == [0, 3, 6]
    assert {name.removesuffix(".grad") for name in table["name"]} == {
        "first.weight",
        "first.output",
        "head.weight",
        "head.output",
    }


def test_a_nan_on_a_step_that_is_not_recorded_names_its_step_and_layer(path, caplog):
    train(path, 9, every=100, include="head", before=lambda step, m: step == 7 and m.second.bias[3].fill_(math.nan))
    run = ns.load(path)
    first = run.findings[0]
    assert (run.verdict, first.kind, first.step, first.module) == ("unsafe", "non_finite", 7, "second")
    assert "At step 7, second.bias is NaN before the forward pass" in caplog.text


def test_a_nan_gradient_under_a_finite_loss_names_the_op_whose_derivative_it_is(path):
    class Rooted(Net):
        def middle(self, x):
            hidden = self.second(x)
            return self.norm(hidden + (hidden * 0).sqrt() if self.broken else hidden)

    train(path, 4, Rooted(), before=lambda step, model: setattr(model, "broken", step == 3))
    first = ns.load(path).findings[0]
    assert (first.step, first.op) == (3, "sqrt")
    assert "the backward pass is at fault" in first.message


def test_a_scalers_first_skipped_steps_are_no_failure(path):
    train(path, 30, scaler=torch.amp.GradScaler("cpu", 2.0**24), every=1)
    run = ns.load(path)
    assert run.details["curves"]["skipped"][:3] == [True] * 3
    assert (run.verdict, kinds(run)["skipped_steps"].severity) == ("safe", "info")


def test_validation_between_steps_is_not_recorded(path):
    train(path, 2, every=1, before=lambda _, model: model(torch.full((100, 8), math.nan)))
    run = ns.load(path)
    assert set(rows_of(run, "first.output")["count"]) == {64}
    assert run.verdict == "safe"


def test_lost_updates_are_those_that_torch_loses_in_narrow_weights(path):
    before = Net().second.weight.detach().clone()
    after = train(path, 1, lr=2e-4)[0].second.weight.detach()
    moved, rows = after != before, rows_of(ns.load(path), "second.weight").set_index("format")
    for format, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        narrow = before.to(dtype)
        lost = (narrow.float() + (after - before)).to(dtype) == narrow
        assert rows["lost_updates"][format] == pytest.approx(lost[moved].float().mean().item())
    assert rows["lost_updates"]["bf16"] > 0.5 > rows["lost_updates"]["fp16"]


def test_a_bf16_run_that_has_stopped_learning_is_unsafe(path):
    train(path, 3, Net().bfloat16(), lr=1e-6, every=1)
    found = next(finding for finding in ns.load(path).findings if finding.kind == "lost_updates")
    assert (found.severity, found.format) == ("unsafe", "bf16")


def test_a_growing_weight_is_projected_to_its_step_of_overflow(path):
    train(
        path,
        40,
        every=2,
        lr=0,
        before=lambda step, m: m.first.bias[0].fill_(100 * 2 ** (step / 10)),
        include="first.bias",
    )
    found = kinds(ns.load(path))["headroom_running_out"]
    assert (found.name, found.format, found.step) == ("first.bias", "fp16", round(10 * math.log2(65504 / 100)))


def test_a_layer_behind_a_dead_activation_has_a_vanishing_gradient(path):
    train(path, 4, every=1, before=lambda _, model: model.first.bias.fill_(-100))
    assert "first.weight.grad" in [f.name for f in ns.load(path).findings if f.kind == "vanishing_gradient"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-30, 1e-5, 1, 3e4])
def test_the_accelerator_path_gives_the_scans_figures(dtype, scale):
    values = torch.randn(3000, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * scale
    values[:4] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    values, formats = values.to(dtype), tuple(FORMATS.values())
    summary = reduce_on_device(values, formats).summary()
    source = format_of(ns.numerics.arrays.as_array(values).dtype) or FP64
    table = from_rows(
        value_measures(summary.values) | cast_measures(summary.values, damage, source, format) | {"format": format.name}
        for format, damage in zip(formats, summary.damage, strict=True)
    )
    check_rows(table, values.double().numpy())
    assert table["sqnr_db"].tolist() == pytest.approx(
        ns.scan({"x": values}, list(FORMATS)).table["sqnr_db"].tolist(), abs=1e-4
    )


def test_the_accelerator_path_never_reads_a_value_on_the_host():
    """A meta tensor has no values, so any copy or wait would raise."""
    assert reduce_on_device(torch.empty(10**9, device="meta"), (FORMATS["fp16"],)).figures.numel() < 3000


def test_closing_leaves_torch_as_it_was(path):
    scale = torch.amp.GradScaler.scale
    train(path, 1)
    assert torch.amp.GradScaler.scale is scale
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize(
    ("options", "message"),
    [({"every": 0}, "every must be"), ({"include": "nothing"}, "leave nothing"), ({"scaler": 3}, "get_scale")],
)
def test_bad_options_are_refused_before_a_file_is_made(path, options, message):
    with pytest.raises(ns.NumstabError, match=message):
        ns.record(Net(), path, **options)
    assert not path.exists()


def test_the_noise_in_a_bias_before_a_batch_norm_is_no_underflow(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    with ns.record(model, tmp_path / "x.numstab", every=1) as recorder:
        (loss := model(torch.randn(16, 8)).square().mean()).backward()
        recorder.step(loss)
    run = ns.load(tmp_path / "x.numstab")
    assert run.table.set_index(["name", "format"])["underflow"]["0.bias.grad", "fp16"] > 0
    assert run.verdict == "safe"
