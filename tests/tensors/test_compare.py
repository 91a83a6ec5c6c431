import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import numstab_core as ns
from numstab_core.tensors.parallel import chunks

BF16 = ml_dtypes.bfloat16


def normal(seed, size=2000):
    return np.random.default_rng(seed).normal(size=size).astype(np.float32)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_the_measures_are_numpys_across_chunks_at_any_magnitude(scale, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4096)
    x = normal(0).astype(float)
    y = x + 0.3 * normal(1)
    row = ns.compare({"w": x * scale}, {"w": y * scale}).table.iloc[0]
    assert row[["sqnr_db", "cosine", "max_abs_error", "max_rel_error", "max_ulp_error"]].tolist() == pytest.approx(
        [
            10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2)),
            x @ y / np.linalg.norm(x) / np.linalg.norm(y),
            np.abs(x - y).max() * scale,
            np.abs((x - y) / x).max(),
            np.max(np.abs(x - y) * scale / np.spacing(np.abs(x * scale))),
        ],
        rel=1e-9,
        abs=0,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, ml_dtypes.float8_e5m2])
def test_a_plain_cast_is_explained_by_rounding_whichever_side_it_is_on(dtype):
    wide, narrow = (
        {"w": normal(0), "s": np.float32(257)},
        {"w": normal(0).astype(dtype), "s": np.float32(257).astype(dtype)},
    )
    verdict = "safe" if np.dtype(dtype).itemsize > 1 else "risky"  # which stored values alone cannot clear
    for run in (ns.compare(wide, narrow), ns.compare(narrow, wide)):
        assert (run.verdict, run.details["first_divergence"]) == (verdict, None)
        assert run.table["max_ulp_error"].max() <= 0.5


def test_the_first_divergence_follows_a_dumps_own_order_or_else_the_layers(tmp_path):
    reference = {name: normal(0) for name in ("stem", "layer.2", "layer.10", "a_head")}
    candidate = {name: (x if name == "stem" else x * 1.05).astype(BF16) for name, x in reference.items()}
    save_file(reference, tmp_path / "sorted.safetensors")
    run = ns.compare(tmp_path / "sorted.safetensors", candidate)
    assert (run.verdict, run.details["first_divergence"], run.findings[0].name) == ("risky", "layer.2", "layer.2")
    assert (
        ns.compare({name: normal(0) for name in ("stem", "a_head", "layer.2")}, candidate).details["first_divergence"]
        == "a_head"
    )


def test_one_wrong_element_in_a_million_is_found():
    x = normal(0, 10**6)
    y = x.astype(BF16)
    y[123] += 0.5
    run = ns.compare({"w": x}, {"w": y})
    assert run.table["excess_bits"][0] < 0.1
    assert run.details["first_divergence"] == "w"


def test_nan_disagreements_are_counted_and_masks_agree():
    x = np.float32([1, np.nan, 2, -np.inf, 7e4, np.nan])
    y = np.float16([1, np.nan, np.nan, -np.inf, np.inf, 3])
    run = ns.compare({"mask": x[[0, 3]], "w": x}, {"mask": y[[0, 3]], "w": y})
    assert run.table[["verdict", "mismatched", "overflow"]].to_numpy().tolist() == [["safe", 0, 0], ["unsafe", 3, 1]]
    assert np.isnan(run.table["max_abs_error"][1])
    assert ns.compare({"w": x}, {"w": x}).verdict == "unsafe"


def test_each_sides_own_mask_fill_agrees_and_a_shared_infinity_does_not_pass():
    masks = [{"m": np.array([0, np.finfo(dtype).min], dtype)} for dtype in (np.float32, np.float16)]
    assert ns.compare(*masks).verdict == "safe"
    assert ns.compare({"w": np.float32([1, np.inf])}, {"w": np.float16([1, np.inf])}).findings[0].kind == "inf"


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "state_dict.model."])
def test_wrappers_are_ignored_and_the_rest_is_listed(prefix):
    reference = {"a.weight": normal(0), "b.weight": normal(1), "gone.weight": normal(2), "c.weight": normal(3, 5)}
    candidate = {"a.weight": normal(0), "b.weight": normal(1), "new.weight": normal(2), "c.weight": normal(3, 6)}
    run = ns.compare(reference, {prefix + name: torch.from_numpy(x) for name, x in candidate.items()})
    assert (run.verdict, run.table["name"].tolist()) == ("risky", ["a.weight", "b.weight"])
    assert {entry["name"]: entry["reason"] for entry in run.details["unmatched"]} == {
        "c.weight": "its shape is [5] in the reference, [6] in the candidate",
        "gone.weight": "only in the reference",
        f"{prefix}new.weight": "only in the candidate",
    }


def test_a_tie_stored_under_either_name_matches():
    weight = normal(0)
    run = ns.compare({"embed": weight, "head": weight}, {"head": weight.copy()})
    assert (run.verdict, run.details["unmatched"]) == ("safe", [])


def test_values_stored_wider_than_they_were_computed():
    x, y = {"w": normal(0)}, {"v": normal(0).astype(BF16).astype(np.float32)}
    assert (ns.compare(x, y).verdict, ns.compare(x, y, format="bf16").verdict) == ("risky", "safe")


def test_nothing_in_common_is_an_error():
    with pytest.raises(ns.NumstabError, match="no tensor of the same name and shape"):
        ns.compare({"a": normal(0), "b": normal(0)}, {"c": normal(0), "d": normal(0)})


@pytest.mark.parametrize("fill", [-1e4, -1e9, None])
def test_a_mask_neither_hides_a_difference_nor_makes_one(fill):
    scores, others = np.random.default_rng(0).normal(0, 10, (2, 64, 64)).astype("f4")
    hidden, dtype = np.triu(np.ones((64, 64), bool), 1), np.float32 if fill == -1e9 else np.float16

    def masked(values):
        return {"s": values + hidden * values.dtype.type(fill or np.finfo(values.dtype).min)}

    others[hidden] = scores[hidden] = abs(scores[hidden])
    assert ns.compare(masked(scores), masked(scores.astype(dtype))).verdict == "safe"
    expected = 10 * np.log10(np.sum(scores[~hidden] ** 2) / np.sum((scores - others)[~hidden] ** 2))
    assert ns.compare(masked(scores), masked(others.astype(dtype))).table["sqnr_db"][0] == pytest.approx(expected, 0.01)
