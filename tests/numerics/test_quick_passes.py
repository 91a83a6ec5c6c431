"""The quick kernels of a trace give what plain float64 arithmetic does."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax

from numstab_core.models.tasks.outputs.logits import compare_logits
from numstab_core.numerics.difference import difference
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.kernels.op_pass import measure_finite_op
from numstab_core.numerics.kernels.own_error import own_error


@pytest.mark.parametrize("noise", [1e-4, 1e-2, 0.2, 5])
def test_kl_is_scipys_for_any_size_of_error_and_with_masks(noise):
    x, error = torch.randn(2, 40, 9000, generator=torch.manual_seed(0))
    x, y = 3 * x - 80, 3 * x - 70 + noise * error
    x[0, :100] = y[0, :100] = -torch.inf
    expected = rel_entr(*(softmax(side.double().numpy(), -1) for side in (x, y))).sum(-1)
    kl, first, second = compare_logits(x, y)
    np.testing.assert_allclose(kl, expected, rtol=1e-5)
    assert (first.tolist(), second.tolist()) == (x.argmax(-1).tolist(), y.argmax(-1).tolist())


@pytest.mark.parametrize("extra", [(1, 1), (3e38, -3e38), (1e-44, 1e10), (0, 1)])
def test_the_largest_errors_of_float32_values_are_those_of_float64(extra):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(5000) * 10.0 ** rng.uniform(-10, 3, 5000)
    x, y = (np.append(side, last).astype("f4") for side, last in zip((x, x.astype("f2")), extra, strict=True))
    found, expected = (difference(x.astype(dtype), y.astype(dtype), FORMATS["fp16"]) for dtype in ("f4", "f8"))
    assert np.hstack(astuple(found)) == pytest.approx(np.hstack(astuple(expected)), 1e-6, 0)


def test_one_pass_over_a_finite_op_agrees_with_the_two_general_ones():
    rng, fp16 = np.random.default_rng(0), FORMATS["fp16"]
    exact = (rng.standard_normal(5000) * 10.0 ** rng.uniform(-10, 3, 5000)).astype("f4")
    low, reference = exact.astype("f2").astype("f4"), exact * rng.uniform(0.99, 1.01, 5000).astype("f4")
    gradient = (rng.standard_normal(5000) * (rng.random(5000) > 0.2)).astype("f4")
    accumulated, own = measure_finite_op(low, exact, reference, gradient, fp16)
    expected = astuple(difference(reference, low, fp16, gradient))
    assert np.hstack(astuple(accumulated)) == pytest.approx(np.hstack(expected), 1e-6, 0)
    assert astuple(own) == pytest.approx(astuple(own_error(low, exact, reference, gradient, fp16)), 1e-6, 0)
    low[4999] = np.inf
    assert measure_finite_op(low, exact, reference, gradient, fp16) is None
