import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.analyses.gradcheck import check
from numstab_core.analyses.gradcheck.expression import Expression, ExpressionError
from numstab_core.analyses.gradcheck.inputs import parse_input, typed_tensor
from tests.analyses.gradcheck.cases import W, X


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("logsumexp(x @ w, -1)", (X @ W).logsumexp(-1)),
        ("torch.where(x > 0, x, -x)[1:, ..., None].sum(dim=0)", X.abs()[1:, :, None].sum(0)),
        ("F.softmax(x.T / sqrt(x.shape[0]), 0) * 2**-1 \N{MINUS SIGN} pi", (X.T / 6**0.5).softmax(0) / 2 - np.pi),
        ("cat([x, w]).reshape(-1).max()", torch.maximum(X, W).max()),
        (
            "attention(x, w, x, is_causal=True)",
            torch.nn.functional.scaled_dot_product_attention(X, W, X, is_causal=True),
        ),
    ],
)
def test_an_expression_means_what_it_does_in_torch(text, expected):
    torch.testing.assert_close(Expression(text, ["x", "w"])(x=X, w=W), expected)


@pytest.mark.parametrize(
    ("text", "problem", "place"),
    [
        ("x + sofmax(x)", "Did you mean softmax", "sofmax"),
        ("x + y", "no input called y", "y"),
        ("1 + (x ^ 2)", r"\*\*, not", "x ^ 2"),
        ("tanh(x @ x[:2])", "reduction dim|shapes", "x @ x[:2]"),
        ("x + * 2", "cannot be read", "*"),
        ("__import__('os')", "no function called", "__import__"),
        ("x.__class__", "not allowed", "x.__class__"),
        ("[x for x in x]", "not allowed", "[x for x in x]"),
        ("(lambda: x)()", "not allowed", "(lambda: x)()"),
        ("exp(x, out=x)", "option out", "x"),
        ("x * 9**9**9", "range", "9**9**9"),
        ("[x] * 999999999", "tensors or numbers", "[x] * 999999999"),
        ("conv1d(x, x[:, :, None], padding=99999999)", "the limit is", "conv1d(x, x[:, :, None], padding=99999999)"),
        ("-" * 50 + "x", "nested more than", "-" * 9 + "x"),
    ],
)
def test_a_mistake_points_at_its_place(text, problem, place):
    with pytest.raises(ExpressionError, match=problem) as error:
        ns.check_gradients(text, {"x": X})
    line, carets = error.value.pointer.splitlines()
    assert line[carets.index("^") : len(carets)] == place


def test_length_and_time_are_limited(monkeypatch):
    with pytest.raises(ns.NumstabError, match="1,000 characters"):
        ns.check_gradients("x+" * 600 + "x", {"x": X})
    monkeypatch.setattr(check, "EXPRESSION_SECONDS", 0)
    with pytest.raises(ns.NumstabError, match="past its limit"):
        ns.check_gradients("x", {"x": X})


@given(
    st.lists(st.sampled_from([*"x()[],.+-*/@:1 '", "sum", "exp", "T", "None", "max", "**"]), max_size=9).map("".join)
)
def test_any_text_gives_a_report_or_a_clear_error(text):
    with contextlib.suppress(ns.NumstabError):
        assert ns.check_gradients(text, {"x": X[:2, :2]}).verdict in ("pass", "fail", "inconclusive")


@pytest.mark.parametrize(
    "text",
    [
        "[[1, -2.5], [3e0, 4]]",
        "[[ 1.  -2.5]\n [ 3.   4. ]]",
        "tensor([[ 1.0000, -2.5000],\n        [ 3.0000,  4.0000]], dtype=torch.float64)",
        "\ufeff1\t\N{MINUS SIGN}2.5\r\n\r\n3\t4\r\n",
        "1,-2.5,\n3,+4,",
        '"1","-2.5"\n"3","4"',
        "1; -2.5\n3; 4",
    ],
)
def test_numbers_are_read_as_people_paste_them(text):
    assert typed_tensor(text).tolist() == [[1, -2.5], [3, 4]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5; 2,5", "comma in 1,5"),
        ("1,000 2,000", "comma in 1,000"),
        ("1 2\n3", "not all of one length"),
        ("1,,2", "empty cell"),
        ("1 2\nx 3", "'x' on line 2"),
        ("[1, 2, ..., 9]", "were not printed"),
        ("", "No numbers"),
        ("\t1\n2\t3", "empty cell"),
        ("normal(99999,99999)", "1 to 4,194,304"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(text, cause):
    with pytest.raises(ns.NumstabError, match=cause):
        parse_input(text, 0)


def test_random_and_file_inputs(tmp_path):
    expected = 2 * np.random.default_rng(5).normal(size=(3, 4))
    np.savez(tmp_path / "d.npz", a=expected, b=np.ones(1))
    for text in ("normal(3x4, scale=2, seed=5)", f"{tmp_path}/d.npz:a"):
        assert parse_input(text, 0).tolist() == expected.tolist()


def test_many_ops_that_are_each_within_the_limit_are_refused_together():
    with pytest.raises(ns.NumstabError, match="The ops up to here"):
        ns.check_gradients("sum(" + "sin(" * 35 + "outer(x, x)" + ")" * 36, {"x": np.ones(4000)})


def test_the_limit_on_an_input_holds_in_python_too():
    with pytest.raises(ns.NumstabError, match="4,194,304 elements"):
        ns.check_gradients("sum(x)", {"x": np.ones(2**22 + 1)})
