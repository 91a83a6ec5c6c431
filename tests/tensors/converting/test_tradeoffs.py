"""Mixes, against trying every combination."""

import itertools

import numpy as np
import pytest

import numstab_core as ns
from numstab_core.tensors.converting import tradeoffs
from numstab_core.tensors.converting.mix_search import formats_needed, search_mixes

FORMATS = ["fp16", "bf16", "fp8_e4m3:channel", "int4:group64"]


@pytest.fixture(scope="module")
def weights():
    random = np.random.default_rng(0)
    found = {f"l{i}.weight": random.standard_t(2 + i, (8 << i % 3, 64)).astype("f4") for i in range(4)}
    return found | {"l0.bias": random.normal(size=8).astype("f4"), "big.weight": found["l1.weight"] * 1e5}


@pytest.fixture(scope="module")
def costs(weights):
    return tradeoffs.format_costs(ns.scan(weights, FORMATS).table, FORMATS)


@pytest.fixture(scope="module")
def every_mix(costs):
    return np.array([costs.of(np.array(c)) for c in itertools.product(*map(np.flatnonzero, costs.offered))])


def test_a_uniform_point_has_the_size_and_error_of_the_real_cast(weights, costs):
    def error(x):
        return np.sum((x.astype("f8") - x.astype("f2")) ** 2) / np.sum(x.astype("f8") ** 2) * x.size

    fitting = [x for name, x in weights.items() if name != "big.weight"]
    row = tradeoffs.uniform_table(costs).iloc[0]
    assert row["bytes"] == sum(2 * x.size for x in fitting) + weights["big.weight"].nbytes
    assert row["error"] == pytest.approx(sum(map(error, fitting)) / sum(x.size for x in weights.values()), rel=1e-4)


def test_no_mix_beats_a_point_of_the_frontier(costs, every_mix):
    frontier = tradeoffs.frontier_of(costs, FORMATS)
    assert (frontier.sizes[0], frontier.errors[-1]) == (every_mix[:, 0].min(), 0)
    for count, (size, error) in enumerate(zip(frontier.sizes, frontier.errors, strict=True)):
        assert costs.of(frontier.after(count)) == pytest.approx((size, error), rel=1e-9, abs=0)
        assert every_mix[every_mix[:, 0] <= size, 1].min() == pytest.approx(error, rel=1e-9, abs=0)


def test_a_budget_is_kept_and_does_at_least_as_well_as_the_frontier_and_any_one_format(costs):
    frontier, alone = tradeoffs.frontier_of(costs, FORMATS), tradeoffs.uniform_table(costs)
    sizes, errors = np.append(frontier.sizes, alone["bytes"]), np.append(frontier.errors, alone["error"])
    for budget in np.linspace(sizes.min(), sizes.max(), 23):
        size, error = costs.of(tradeoffs.within_size(costs, frontier, FORMATS, budget))
        assert size <= budget
        assert error <= errors[sizes <= budget].min() * (1 + 1e-9)
    for budget in np.geomspace(1e-10, 1, 23):
        size, error = costs.of(tradeoffs.within_error(costs, frontier, FORMATS, budget))
        assert error <= budget
        assert size <= sizes[errors <= budget].min()


def test_pins_hold_under_any_budget_and_a_pattern_spares_what_cannot_take_it(costs):
    pinned = tradeoffs.pinned(costs, {"l1.weight": "keep", "l0.*": "int4:group64", "big*": "fp16"})
    choice = tradeoffs.within_size(pinned, tradeoffs.frontier_of(pinned, ["bf16"]), ["bf16"], 0)
    assert dict(tradeoffs.choice_table(pinned, choice)[["name", "format"]].to_numpy()) == {
        "big.weight": "keep", "l0.bias": "keep", "l0.weight": "int4:group64", "l1.weight": "keep",
        "l2.weight": "bf16", "l3.weight": "bf16",
    }  # fmt: skip
    with pytest.raises(ns.NumstabError, match=r"big\.weight cannot be pinned to fp16"):
        tradeoffs.pinned(costs, {"big.weight": "fp16"})


def test_a_search_says_whether_it_met_its_budget_and_gives_a_mix_that_convert_takes(weights, tmp_path):
    pins = {"l1.weight": "bf16"}
    formats = formats_needed(["fp16", "fp8_e4m3:channel"], pins)
    search = search_mixes(
        tradeoffs.format_costs(ns.scan(weights, formats).table, formats), ["fp16", "fp8_e4m3:channel"], pins
    )
    stored = sum(x.nbytes for x in weights.values())
    assert [search.within_size(share * stored).met for share in (0.1, 0.4)] == [False, True]
    assert [search.within_error(decibels).met for decibels in (40, 80)] == [True, False]  # bf16 has about 55
    mix = search.within_size(0.4 * stored)
    assert mix.formats["l1.weight"] == "bf16"
    assert ns.convert(weights, tmp_path / "out", mix.formats).bytes_after == mix.bytes
