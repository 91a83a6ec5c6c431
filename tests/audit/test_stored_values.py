"""Generated tensors, dumps and histories, each with a healthy twin. The truth comes from NumPy and ml_dtypes.

A ruined case is never safe, however it is named, wrapped, cut up or padded, and its twin always is.
"""

import json
import os
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import numstab_core as ns

FIRST_SEED = int(os.environ.get("NUMSTAB_AUDIT_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + max(int(os.environ.get("NUMSTAB_AUDIT_CASES", "0")) // 30, 6))
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
RANKS = {"safe": 0, "risky": 1, "unsafe": 2}
NAMES = ["fc.weight", "x", "arr_0", "hidden_states", "encoder.layers.3.mlp.up_proj.weight", "table", "logits"]
RUINED_DB, HEALTHY_DB = 6, 25

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def pick(random, choices):
    return choices[random.integers(len(choices))]


def cast(values, format):
    with np.errstate(over="ignore"):
        return values.astype(DTYPES[format])


def sqnr_db(reference, candidate):
    """The SQNR about the reference's own mean, or minus infinity if the candidate is not finite."""
    reference, candidate = reference.astype(float), candidate.astype(float)
    if not np.isfinite(candidate).all():
        return -np.inf
    with np.errstate(divide="ignore"):
        return 10 * np.log10(reference.var() / np.square(candidate - reference).mean())


def shape_and_part(random):
    """A shape, and the index of one row, column or example in it."""
    shape = pick(random, [(64, 48), (700, 32), (24, 900), (6, 40, 64), (2000, 12), (12, 2000), (1, 300, 32)])
    axis = pick(random, [axis for axis, size in enumerate(shape) if size > 1])
    index = [slice(None)] * len(shape)
    index[axis] = random.integers(shape[axis])
    if len(shape) == 3 and axis == 1:
        index[0] = random.integers(shape[0])
    return shape, tuple(index)


@dataclass
class Stored:
    """A tensor of which a format ruins a part, and its healthy twin."""

    format: str
    healthy: np.ndarray
    faulty: np.ndarray


def stored_case(random):
    shape, part = shape_and_part(random)
    healthy = (random.normal(size=shape) * 10 ** random.uniform(-2, 2)).astype("f4")
    faulty = healthy.copy()
    fault = pick(random, ["overflow", "underflow", "underflow", "nan", "level"])
    format = "fp16"
    if fault == "level":
        format, part = pick(random, list(DTYPES)), ...
        faulty += healthy.std() * 2**13
    else:
        sizes = {"overflow": 1e6, "underflow": 10 ** random.uniform(-20, -8.3), "nan": np.nan}
        faulty[part] *= sizes[fault] / healthy.std()
    assert sqnr_db(faulty[part], cast(faulty, format)[part]) < RUINED_DB
    assert sqnr_db(healthy[part], cast(healthy, format)[part]) > HEALTHY_DB
    return Stored(format, healthy, faulty)


def ruined(random, reference, candidate, part):
    """The candidate with zeros, noise or the wrong sign in one part."""
    candidate = candidate.copy()
    values = reference[part]
    wrong = pick(random, [0 * values, -values, random.normal(size=values.shape) * values.std()])
    candidate[part] = wrong.astype(candidate.dtype)
    assert sqnr_db(values, candidate[part]) < RUINED_DB
    return candidate


def layouts(random, folder):
    """Ways to give one tensor, each a function from it to a source. Both sides of a comparison get the same."""
    name, other_name = pick(random, NAMES), pick(random, NAMES)
    padding = {f"pad.{index}.weight": random.normal(size=(16, 24)).astype("f4") for index in range(20)}

    def padded(values):
        return {key: pad.astype(values.dtype) for key, pad in padding.items()} | {name: values}

    def sharded(values):
        path = folder / f"shards{len(list(folder.iterdir()))}"
        path.mkdir()
        files = {}
        for index, (key, tensor) in enumerate(list(padded(values).items())[-3:]):
            files[key] = f"model-{index + 1:05}-of-00003.safetensors"
            save_file({key: tensor}, path / files[key])
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return path

    return {
        "plain": lambda values: {name: values},
        "renamed": lambda values: {other_name: values},
        "wrapped": lambda values: {"state_dict": {"module": {name: values}}},
        "with a batch axis": lambda values: {name: values[None]},
        "padded": padded,
        "among its like": lambda values: {f"layer.{index}.weight": values.copy() for index in range(16)},
        "sharded": sharded,
    }


def assert_nothing_improves(verdicts):
    assert verdicts["plain"] != "safe"
    assert not {way for way, verdict in verdicts.items() if RANKS[verdict] < RANKS[verdicts["plain"]]}


def in_batches(values):
    return {f"batch.{index}": part for index, part in enumerate(np.array_split(values, 2)) if part.size}


def test_a_scan(seed, tmp_path):
    random = np.random.default_rng([seed, 0])
    case = stored_case(random)
    ways = layouts(random, tmp_path)
    assert {ns.scan(way(case.healthy), case.format).verdict for way in ways.values()} == {"safe"}
    assert_nothing_improves({name: ns.scan(way(case.faulty), case.format).verdict for name, way in ways.items()})
    if len(case.faulty) >= 16 or case.faulty.ndim == 3:  # else half a column is too short to judge
        assert ns.scan(in_batches(case.faulty), case.format).verdict != "safe"


def test_a_scan_in_int8(seed):
    random = np.random.default_rng([seed, 1])
    shape, part = shape_and_part(random)
    healthy = (random.normal(size=shape) * 10 ** random.uniform(-6, 6)).astype("f4")
    faulty = healthy.copy()
    faulty[part] *= 10 ** random.uniform(-9, -2.5)
    step = abs(faulty).max() / 127.5
    assert sqnr_db(faulty[part], np.rint(faulty[part] / step) * step) < RUINED_DB
    verdicts = [ns.scan({"fc.weight": values}, "int8:tensor").verdict for values in (healthy, faulty)]
    assert (verdicts[0], verdicts[1] != "safe") == ("safe", True)


def test_a_comparison_with_a_cast(seed, tmp_path):
    random = np.random.default_rng([seed, 2])
    case = stored_case(random)
    ways = layouts(random, tmp_path)

    def verdicts(values):
        return {name: ns.compare(way(values), way(cast(values, case.format))).verdict for name, way in ways.items()}

    assert set(verdicts(case.healthy).values()) == {"safe"}
    assert "safe" not in verdicts(case.faulty).values()


def pair_case(random):
    """A reference with one part that may be far smaller than the rest, its cast, and that with the part ruined."""
    shape, part = shape_and_part(random)
    format = pick(random, list(DTYPES))
    reference = (random.normal(size=shape) * 10 ** random.uniform(0, 3)).astype("f4")
    reference[part] *= pick(random, [1, 1e-2, 1e-4])
    healthy = cast(reference, format)
    assert sqnr_db(reference[part], healthy[part]) > HEALTHY_DB
    return reference, healthy, ruined(random, reference, healthy, part)


def test_a_comparison_with_a_ruined_part(seed, tmp_path):
    random = np.random.default_rng([seed, 3])
    reference, healthy, faulty = pair_case(random)
    ways = layouts(random, tmp_path)
    assert {ns.compare(way(reference), way(healthy)).verdict for way in ways.values()} == {"safe"}
    assert "safe" not in {ns.compare(way(reference), way(faulty)).verdict for way in ways.values()}
    for factor in (2.0**-40, 2.0**40):
        sides = ({"x": values.astype("f4") * np.float32(factor)} for values in (reference, faulty))
        assert ns.compare(*sides, format="bf16").verdict != "safe"


def test_a_shift_does_not_hide_an_error(seed):
    random = np.random.default_rng([seed, 4])
    reference = random.normal(size=shape_and_part(random)[0]).astype("f4")
    candidate = random.permuted(reference)
    name, shift = pick(random, NAMES), pick(random, [-1, 1]) * 10 ** random.uniform(0, 6)
    sides = [{name: values + np.float32(shift)} for values in (reference, candidate)]
    for treat_as in ("weights", "activations"):
        assert ns.compare(*sides, format="bf16", treat_as=treat_as).verdict != "safe"


def run_of(inputs, matrices, format, fault=None):
    """The dump of a residual network, rounded after each layer. `fault` may change each layer's result."""
    dump = {}
    values = inputs
    for index, matrix in enumerate(matrices):
        values = values.astype("f4")
        if format:
            matrix = cast(matrix, format).astype("f4")
        values = values + np.tanh(values @ matrix)
        if format:
            values = cast(values, format)
        if fault:
            values = fault(index, values)
        dump[f"layers.{index}"] = values
    return dump


def test_a_dump(seed):
    random = np.random.default_rng([seed, 5])
    shape, part = shape_and_part(random)
    shape, part = (*shape[:-1], min(shape[-1], 256)), (*part[:-1], part[-1] if part[-1] == slice(None) else 3)
    format, depth = pick(random, list(DTYPES)), pick(random, [3, 8, 22])
    inputs = random.normal(size=shape).astype("f4")
    matrices = (random.normal(size=(depth, shape[-1], shape[-1])) * 0.3 / shape[-1] ** 0.5).astype("f4")
    reference, healthy = run_of(inputs, matrices, None), run_of(inputs, matrices, format)
    assert min(sqnr_db(reference[name], healthy[name]) for name in reference) > HEALTHY_DB
    at = pick(random, [depth - 1, random.integers(depth)])

    def fault(index, values):
        return ruined(random, reference[f"layers.{at}"], values, part) if index == at else values

    faulty = run_of(inputs, matrices, format, fault)
    ways = {
        "plain": lambda dump: dump,
        "renamed": lambda dump: {f"{index:03}_logits": values for index, values in enumerate(dump.values())},
        "wrapped": lambda dump: {"outputs": {"module": dump}},
        "widened": lambda dump: {name: values.astype("f4") for name, values in dump.items()},
        "scaled": lambda dump: {name: values.astype("f4") * 64 for name, values in dump.items()},
        "with its inputs last": lambda dump: dump | {"inputs": inputs.astype(dump["layers.0"].dtype)},
    }
    if at == depth - 1:  # among experts, only the output's slices are judged
        ways["named as experts"] = lambda dump: {f"experts.{name}": values for name, values in dump.items()}
    assert {ns.compare(way(reference), way(healthy), treat_as="activations").verdict for way in ways.values()} == {
        "safe"
    }
    for treat_as in (None, "activations"):
        assert "safe" not in {
            ns.compare(way(reference), way(faulty), treat_as=treat_as).verdict for way in ways.values()
        }


def test_error_that_builds_up_is_not_excused_by_a_healthy_tensor_after_it(seed):
    random = np.random.default_rng([seed, 6])
    values, noise = random.normal(size=(2, 10, 4, 16, 32)).astype("f4")
    count = pick(random, [7, 8, 10])
    reference = {f"step.{index}": values[index] for index in range(count)}
    candidate = {f"step.{index}": values[index] + noise[index] * 3e-3 * 2**index for index in range(count)}
    assert sqnr_db(values[count - 1], candidate[f"step.{count - 1}"]) < 20
    extras = {"plain": ({}, {}), "exact": ({"z": values[0] + 1}, {"z": values[0] + 1})}
    extras["rounded"] = ({"z": values[0] + 1}, {"z": cast(values[0] + 1, "bf16")})
    assert_nothing_improves(
        {
            name: ns.compare(reference | ours, candidate | theirs, format="bf16").verdict
            for name, (ours, theirs) in extras.items()
        }
    )


def test_a_tensor_tracker(seed):
    random = np.random.default_rng([seed, 7])
    case = stored_case(random)
    first = int(random.integers(1, 6))
    length = pick(random, [12, 40, 300])
    small = random.normal(size=8).astype("f4")

    def history(values, **settings):
        tracker = ns.TensorTracker(**settings)
        id = tracker.track(case.healthy, pick(random, NAMES))
        for number in range(1, length):
            tracker.record(id, "op", values if number in (first, first + 4) else small)
        return tracker.to_run()

    assert history(case.healthy, max_operations=3).verdicts[case.format] == "safe"
    runs = [history(case.faulty, max_operations=limit) for limit in (1000, 0, length - first - 2)]
    assert runs[0].verdicts[case.format] != "safe"
    for run in runs:
        assert run.verdicts == runs[0].verdicts
        assert {finding.step for finding in run.findings if finding.is_serious} == {first}
    assert history(case.faulty, operations=["another"]).verdicts[case.format] != "safe"


def test_a_precision_tracker(seed):
    random = np.random.default_rng([seed, 8])
    reference, healthy, faulty = pair_case(random)
    first = int(random.integers(5))

    def tracked(value, **settings):
        tracker = ns.PrecisionTracker(alerts=False, **settings)
        for step in range(12):
            tracker.track("x", reference, value if step in (first, first + 4) else healthy)
        return tracker

    assert tracked(healthy, max_records=2).to_run().verdict == "safe"
    trackers = {"plain": tracked(faulty), "short": tracked(faulty, max_records=1)}
    assert_nothing_improves({name: tracker.to_run().verdict for name, tracker in trackers.items()})
    for tracker in trackers.values():
        assert tracker.problems()[0].step == tracker.to_run().findings[0].step == first
    assert tracked(faulty, sample_rate=0.7, seed=seed).to_run().verdict != "safe"
