"""A .pt2 file as a model: its rows, its fix, its inputs, and what it may not do."""

import inspect
import pickle
import runpy
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import numstab_core as ns
from numstab_core.backends.torch.exported import run_limits
from numstab_core.backends.torch.exported.size_expressions import parsed, value_of
from numstab_core.files import limits
from tests.models.sources.exported.exporting import Norm, Overflowing, X, exported, rewritten


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return exported(Overflowing(), tmp_path_factory.mktemp("export"))


def first_node(program):
    return program["graph_module"]["graph"]["nodes"][0]


def test_the_overflow_is_named_by_its_module_and_line(file):
    line = inspect.getsourcelines(Norm.forward)[1] + 1
    run = ns.trace(file)
    assert run.verdict == "unsafe"
    assert run.findings[0].message.startswith(f"pow in norm (exporting.py:{line})")


def test_every_fix_that_passes_holds_on_the_original(file, tmp_path):
    passed = [fix for fix in ns.plan(file, list(X.new_ones(4, 1, 1, 1).cumsum(0) / 4 * X)).fixes if fix.met]
    assert {"rescale", "keep"} <= {fix.kind for fix in passed}
    expected = Overflowing()(X)
    for fix in passed:
        (tmp_path / "fix.py").write_text(fix.code)
        mended = runpy.run_path(str(tmp_path / "fix.py"))["apply"](Overflowing())
        assert (mended(X) - expected).norm() < 0.03 * expected.norm()


def test_a_diff_with_a_module_blames_the_layer_that_differs(file):
    port = Overflowing()
    assert ns.diff(port, file, X).verdict == ns.diff(file, port).verdict == "safe"
    port.norm.variance_epsilon = 1e5
    assert ns.diff(file, port).findings[0].message.startswith("norm computes something else")


def test_arrays_are_matched_by_the_names_of_the_arguments(file, tmp_path):
    np.savez(tmp_path / "small.npz", x=X.numpy() / 100)
    np.savez(tmp_path / "short.npz", x=X.numpy()[:, :5])
    assert ns.trace(file, data=tmp_path / "small.npz").verdict == "safe"
    with pytest.raises(ns.NumstabError, match=r"shape \[16, 5, 8\] for x. It was exported for \[16, 12, 8\]"):
        ns.trace(file, data=tmp_path / "short.npz")
    with pytest.raises(ns.NumstabError, match="takes tensors"):
        ns.trace(file, "some text")


class Summing(nn.Module):
    """Its sum is about 7,000 at 12 positions, and so overflows fp16 from about 110."""

    def forward(self, x):
        return (x.abs() + 580).sum(1) / x.shape[1] * x[:, 0]


@pytest.mark.parametrize(
    ("length", "grows"), [(Dim.STATIC, False), (Dim("n", max=24), False), (Dim("n", max=999), True)]
)
def test_only_a_dynamic_axis_grows_and_only_to_its_limit(length, grows, tmp_path):
    run = ns.trace(exported(Summing(), tmp_path, dynamic_shapes=[{1: length}]))
    assert any(finding.kind == "growth" for finding in run.findings) == grows


class EvenOnly(nn.Module):
    def forward(self, x):
        return x.sin() if x.shape[1] % 2 == 0 else x.exp()


def test_inputs_that_the_original_would_send_another_way_are_refused(tmp_path):
    file = exported(EvenOnly(), tmp_path, dynamic_shapes=[{1: Dim.AUTO}])
    assert ns.trace(file, X[:, :10]).verdict == "safe"
    with pytest.raises(ns.NumstabError, match=r"holds only for inputs with|does not take the shape"):
        ns.trace(file, X[:, :11])


@pytest.mark.parametrize(
    "target",
    [
        "torch.ops.aten.from_file.default",
        "torch.ops.aten._print.default",
        "torch.ops.aten.manual_seed.default",
        "torch.ops.aten.mul.left_t",
        "torch.ops.aten.add.__class__",
        "torch.ops._c10d_functional.all_reduce.default",
        "torch.ops.mine.linear.default",
        "torch.ops.higher_order.while_loop",
        "_operator.attrgetter",
        "torch.load",
    ],
)
def test_an_unknown_op_is_refused_by_name(file, target):
    with pytest.raises(ns.NumstabError, match=f"uses {target.removeprefix('torch.ops.')}, which is not among"):
        ns.trace(rewritten(file, lambda program: first_node(program).update(target=target)))


def test_no_text_or_pickle_in_the_file_is_run(file, tmp_path):
    marker = tmp_path / "marker"
    code = f"open({str(marker)!r}, 'w')"

    class Opening:
        def __reduce__(self):
            return open, (str(marker), "w")

    def change(program):
        program["guards_code"] = [code]
        size = {"as_expr": {"expr_str": code, "hint": {"as_int": 16}}}
        program["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0] = size

    with pytest.raises(ns.NumstabError, match="does not take the shape"):
        ns.trace(rewritten(file, change))
    torch.save(((Opening(),), {}), tmp_path / "inputs.pt", pickle_module=pickle)
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(tmp_path / "pickled.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(
                name, (tmp_path / "inputs.pt").read_bytes() if "sample_inputs" in name else source.read(name)
            )
    with pytest.raises(ns.NumstabError, match="no example inputs"):
        ns.trace(tmp_path / "pickled.pt2")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("Add(Mul(Integer(2), Symbol('s0', positive=True)), Integer(-1))", 13),
        ("L['x'].size()[1] % 4 == 0 and 2 <= L['x'].size()[0] < 16", False),
        ("9 ** 9 ** 9 ** 9", None),
        ("'a' * 10000000000", None),
        ("L['x'].zero_()", None),
    ],
)
def test_sizes_are_computed_from_numbers_alone(text, value):
    assert value_of(parsed(text), {"s0": 7, "L": {"x": X}}) == value


class Repeating(nn.Module):
    def forward(self, x):
        return x.repeat(100_000, 1_000, 1).sum(0)[:8]


class Multiplying(nn.Module):
    def forward(self, x):
        square = x[0, :1, :1].expand(10_000, 10_000)
        return square @ square


@pytest.mark.parametrize(
    ("model", "cause"), [(Repeating, "needs more than .* at repeat"), (Multiplying, "longer than")]
)
def test_an_op_that_would_pass_a_limit_never_starts(model, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GRAPH_SECONDS", 1.0)
    monkeypatch.setattr(run_limits.RunLimits, "spend", lambda *_: None)  # so that only the forecast can refuse it
    with pytest.raises(ns.NumstabError, match=cause):
        ns.trace(exported(model(), tmp_path))


class Unbinding(nn.Module):
    def forward(self, x):
        return sum(x.unbind(1))


def test_nor_does_one_that_would_make_too_many_tensors(tmp_path, monkeypatch):
    file = exported(Unbinding(), tmp_path)
    monkeypatch.setattr(run_limits, "_MOST_PIECES", 11)
    with pytest.raises(ns.NumstabError, match="unbind would make more than 11 tensors"):
        ns.trace(file)


def test_the_time_of_a_run_adds_up(file, monkeypatch):
    monkeypatch.setattr(limits, "GRAPH_SECONDS", 1e-6)
    with pytest.raises(ns.NumstabError, match="takes longer than"):
        ns.trace(file)


def test_a_damaged_file_says_so(file, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(file.read_bytes()[:2000])
    torch.save({"weight": X}, tmp_path / "saved.pt2")
    with pytest.raises(ns.NumstabError, match="cut off or damaged"):
        ns.trace(tmp_path / "cut.pt2")
    with pytest.raises(ns.NumstabError, match="Export it again"):
        ns.trace(tmp_path / "saved.pt2")
    with pytest.raises(ns.NumstabError, match="cut off or damaged"):
        ns.trace(rewritten(file, lambda program: first_node(program).pop("inputs")))
