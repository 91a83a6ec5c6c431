"""A back end of forty lines of NumPy, with no gradients, gets its verdict, culprit and rows from the same engine."""

import ml_dtypes
import numpy as np
import pytest
import torch

import numstab_core as ns
from numstab_core.analyses.trace.trace_result import trace_precision
from numstab_core.engine.baseline import recorded_baseline
from numstab_core.engine.executable import Execution, Reference
from numstab_core.engine.op_measures import measure_op
from numstab_core.engine.op_records import OpKey, OpRecord
from numstab_core.engine.precision import expand_recipe
from numstab_core.models.sources.subject import Subject
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import FP32
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Thresholds

STAGES = {"grow": lambda x: x * 100, "square": np.square, "root": np.sqrt}
X = np.float32([1.137, 2.319, 3, 0.713])  # 300 squared is past fp16's largest value


class NumpyRunner:
    batches, reference_format, device_name = (X,), FP32, "cpu"

    def _stages(self, precision=None, rounded=()):
        x = X
        for name, function in STAGES.items():
            with np.errstate(all="ignore"):
                x = exact = function(x)
                x = x.astype(precision.narrow.dtype).astype("f4") if name in rounded else x
            yield name, x, exact

    def _outputs(self, *how):
        return [torch.from_numpy([*self._stages(*how)][-1][1])]

    def numbered_classes(self):
        return {}

    def place(self, precision):
        return "in NumPy"

    def record_reference(self, probe):
        return Reference(self._outputs())

    def run(self, precision):
        yield Execution(self._outputs(precision, STAGES))

    def trace(self, precision, progress):
        ops, format = [], precision.narrow
        for (name, x, exact), (_, true, _) in zip(self._stages(precision, STAGES), self._stages(), strict=True):
            key, measures = OpKey(Site(name, "map"), 1, 1), measure_op(format, x, exact, true, None)
            ops.append(OpRecord(key, "elementwise", x.shape, format, *measures, key, (), ops[-1:], (), False, 0))
        return Execution(self._outputs(precision, STAGES), ops=ops)

    def round_only(self, precision, ops, clip):
        return Execution(self._outputs(precision, [op.site.module for op in ops]))


class Unpadded(Task):
    def pick(self, outputs, batches):
        return list(enumerate(outputs))


def traced(format, backward=False):
    subject, baseline = Subject(None, (), "chain", Unpadded()), recorded_baseline(NumpyRunner(), Unpadded())
    return trace_precision(subject, baseline, expand_recipe("cast", format), Thresholds(), backward)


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


def test_gradients_are_optional():
    with pytest.raises(ns.NumstabError, match="no backward pass"):
        traced("bf16", backward=True)
