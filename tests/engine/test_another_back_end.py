"""A back end of a few lines of NumPy, with no gradients, is loaded, evaluated and judged like any other."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch

import numstab_core as ns
from numstab_core.backends.backend import BackendModel
from numstab_core.engine.executable import Execution
from numstab_core.engine.ops.op_measures import measure_op
from numstab_core.engine.ops.op_records import OpKey, OpRecord
from numstab_core.engine.precision import IN_FP32, Precision
from numstab_core.results.sites import Site

STAGES = {"grow": lambda x: x * 100, "square": np.square, "root": np.sqrt}
X = np.float32([1.137, 2.319, 3, 0.713])  # 300 squared is past fp16's largest value


def stages(batch, precision=IN_FP32, rounded=STAGES):
    """Each stage's name, its result, and that before it was rounded."""
    x = batch.args[0].numpy()
    for name, function in STAGES.items():
        with np.errstate(all="ignore"):
            x = exact = function(x)
            if name in rounded:
                x = x.astype(precision.narrow.dtype).astype("f4")
        yield name, x, exact


def output(batch, *how):
    *_, (_, result, _) = stages(batch, *how)
    return torch.from_numpy(result)


class NumpyModel(BackendModel):
    def run(self, batches):
        return (Execution([output(batch)]) for batch in batches)

    def under(self, precision):
        return NumpyCandidate(self, precision)

    def record(self, batches, probe):
        return NumpyRecording(batches, [output(batch) for batch in batches])

    def describe_run(self, precision):
        return "in NumPy"


@dataclass
class NumpyCandidate:
    traceable: NumpyModel
    precision: Precision

    def run(self, batches):
        return (Execution([output(batch, self.precision)]) for batch in batches)


@dataclass
class NumpyRecording:
    batches: list
    outputs: list
    why_no_gradients = "NumPy has none"

    def first_non_finite(self):
        return None

    def trace(self, precision, progress):
        ops, format = [], precision.narrow
        for number, batch in enumerate(self.batches, 1):
            for (name, x, exact), (_, true, _) in zip(stages(batch, precision), stages(batch), strict=True):
                key, measures = OpKey(Site(name, "map"), number, 1), measure_op(format, x, exact, true, None)
                ops.append(OpRecord(key, "elementwise", x.shape, format, *measures, key, (), ops[-1:], (), False, 0))
        return Execution([output(batch, precision) for batch in self.batches], ops=ops)

    def round_only(self, precision, ops, clip):
        rounded = [op.site.module for op in ops]
        return Execution([output(batch, precision, rounded) for batch in self.batches])


def traced(format, backward=False):
    return ns.trace(NumpyModel(), torch.from_numpy(X), format, backward=backward)


def test_its_overflow_is_blamed_and_put_into_the_same_words():
    run = traced("fp16")
    assert (run.verdict, [(found.kind, found.module) for found in run.findings]) == ("unsafe", [("overflow", "square")])
    assert "reaches 90,000, past fp16's largest value, 65504" in run.findings[0].message
    assert run.table["share"].tolist() == [0, 1, 0]
    assert "in NumPy" in run.evidence


def test_its_output_is_scored_as_numpy_would():
    run, true, low = traced("bf16"), 100 * X.astype("f8"), X
    for function in STAGES.values():
        low = function(low).astype(ml_dtypes.bfloat16).astype("f4")
    assert run.verdict == "safe"
    expected = 10 * np.log10(np.sum(true**2) / np.sum((true - low) ** 2))
    assert run.details["output"]["sqnr_db"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("format", "verdict"), [("bf16", "safe"), ("fp16", "unsafe")])
def test_it_can_be_the_candidate_for_a_torch_model(format, verdict):
    reference = torch.nn.Linear(4, 4, bias=False)
    reference.weight.data = 100 * torch.eye(4)
    assert ns.diff(reference, NumpyModel(), torch.from_numpy(X), format=format).verdict == verdict


def test_gradients_are_optional():
    with pytest.raises(ns.NumstabError, match="no backward pass"):
        traced("bf16", backward=True)
