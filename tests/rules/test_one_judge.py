"""All who ask the same question get the same answer."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numstab_core as ns
from tests.models.failures import Chain

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8_e5m2": ml_dtypes.float8_e5m2}
ROLES = {
    "fc.weight": "weight",
    "table": "weight",
    "attention_mask": "buffer",
    "logits": "activation",
    "hidden_states": "activation",
    "fc.weight.grad": "gradient",
}
X = np.random.default_rng(0).normal(size=256).astype("f4")


def with_first(values, value):
    return np.concatenate([np.array([value], values.dtype), values[1:]])


@st.composite
def references(draw, fills=()):
    values = X[: draw(st.sampled_from([1, 3, 256]))] * np.float32(2.0 ** draw(st.integers(-30, 20)))
    values = values * draw(st.sampled_from([1, 1, 1, 0]))
    return (
        with_first(values, special)
        if (special := draw(st.sampled_from([None, None, np.nan, np.inf, -np.inf, *fills])))
        else values
    )


FAULTS = st.sampled_from([np.positive, np.negative, np.flip, np.zeros_like]) | st.one_of(
    st.floats(-12, 1).map(lambda power: lambda x: x * np.float32(1 + 2**power)),
    st.sampled_from([np.nan, np.inf, -np.inf, 0, 1]).map(lambda value: lambda x: with_first(x, value)),
)


def cast(values, format):
    with np.errstate(all="ignore"):
        return values.astype(DTYPES[format])


def compared(name, reference, candidate, **options):
    return ns.compare({name: reference}, {name: candidate}, **options).verdict


def tracked(name, reference, candidate, **settings):
    tracker = ns.PrecisionTracker(alerts=False, **settings)
    tracker.track(name, reference, candidate, role=ROLES[name])
    assert tracker.has_problems() == (tracker.to_run().verdict != "safe")
    return tracker.to_run().verdict


def traced(reference, candidate):
    """Of a model that gives these outputs, at full precision and in fp16."""
    model = Chain(give=lambda x: torch.from_numpy(reference if x.dtype == torch.float32 else candidate))
    return ns.trace(model, torch.ones(1)).verdict


@settings(max_examples=400)
@given(
    st.sampled_from(list(ROLES)),
    references([-1e9, np.finfo("f4").min]),
    FAULTS,
    st.sampled_from(list(DTYPES)),
    st.sampled_from([0.5, 1, 4]),
)
def test_compare_and_the_tracker_agree_on_what_one_rounding_explains(name, reference, fault, format, bits):
    with np.errstate(all="ignore"):
        pair = name, reference, cast(fault(reference), format)
    assert compared(*pair, max_excess_bits=bits, treat_as="weights") == tracked(*pair, max_excess_bits=bits)


@settings(max_examples=400)
@given(st.sampled_from(list(ROLES)), references(), st.sampled_from(list(DTYPES)))
def test_a_scan_foretells_what_a_comparison_says_of_the_cast(name, reference, format):
    """Headroom is left out: it asks about values that are yet to come."""
    foretold = ns.scan({name: reference}, format, min_headroom_bits=0).verdict
    assert foretold == compared(name, reference, cast(reference, format))


@settings(max_examples=60)
@given(FAULTS, st.sampled_from([0.5, np.nan, np.inf, -np.inf]))
def test_an_output_that_one_of_trace_and_compare_condemns_the_other_does_not_clear(fault, first):
    """A model's error builds up beyond one rounding, and each of its scalars is an example, so they differ a little."""
    candidate = cast(fault(reference := with_first(X, first)), "fp16").copy()
    verdicts = traced(reference, candidate), compared("logits", reference, candidate)
    assert verdicts not in [("unsafe", "safe"), ("safe", "unsafe"), ("risky", "unsafe")]


@pytest.mark.parametrize(
    ("name", "reference", "candidate", "verdict"),
    [
        ("hidden_states", X, -X, "unsafe"),  # -6 dB
        ("hidden_states", X, X * np.float32(1.05), "risky"),  # 26 dB
        ("hidden_states", with_first(X, np.inf), with_first(X, np.inf), "unsafe"),
        ("hidden_states", with_first(X, np.inf), with_first(X * np.float32(1.05), np.inf), "unsafe"),
        ("fc.weight", with_first(X, -np.inf), with_first(X, -np.inf), "unsafe"),
        ("fc.weight", with_first(0 * X, -np.inf), with_first(0 * X, -np.inf), "unsafe"),
        ("logits", with_first(X, -np.inf), with_first(X, -np.inf), "safe"),
        ("table", np.float32([257]), cast(np.float32([257]), "bf16"), "safe"),  # half a step, by chance
    ],
)
def test_the_answer_that_they_share_is_the_right_one(name, reference, candidate, verdict):
    assert compared(name, reference, candidate) == tracked(name, reference, candidate) == verdict
