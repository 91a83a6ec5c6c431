"""The audit of quantised graphs and fused nodes. A plain InferenceSession and NumPy say which are ruined."""

import os
import random

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime import quantization

import numstab_core as ns
from tests.analyses.onnx.building import normal, written
from tests.audit import oracle

FIRST_SEED = int(os.environ.get("NUMSTAB_AUDIT_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + max(int(os.environ.get("NUMSTAB_AUDIT_CASES", "0")) // 50, 8))
WIDTH = 64
SIGNATURE = f"g (float[1, 16, {WIDTH}] x) => (float[1, 16, {WIDTH}] y)"
FP16_LARGEST = float(np.finfo(np.float16).max)


def inputs_for(seed):
    return [{"x": normal(1, 16, WIDTH, seed=seed + number)} for number in range(8)]


def outputs_of(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return [torch.from_numpy(np.concatenate([session.run(None, batch)[0] for batch in inputs])).double()]


def two_layers(path, seed, fault):
    """Each fault leaves the function in fp32 a plain one, and spoils the scales of 8 bits."""
    inputs = inputs_for(seed)
    up, down = normal(WIDTH, WIDTH, seed=seed) / 8, normal(WIDTH, WIDTH, seed=seed + 1) / 8
    place = seed % WIDTH
    if fault == "a massive channel":
        up[:, place] *= 3000
        down[place] /= 3000
    elif fault == "a faint column":
        down[:, place] /= 3000
    elif fault == "a massive token":
        inputs[seed % len(inputs)]["x"][0, 0] *= 3000
    text = f"{SIGNATURE} {{ h = MatMul(x, up) active = Relu(h) y = MatMul(active, down) }}"
    return written(path, text, up=up, down=down), inputs


class Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.left = iter(inputs)

    def get_next(self):
        return next(self.left, None)


def verdict_on_quantised(writer, path, out, inputs):
    unsigned = quantization.QuantType.QUInt8
    if writer == "convert":
        return ns.convert(path, out, "int8:channel", inputs=inputs).verdict
    if writer == "quantize_dynamic":
        quantization.quantize_dynamic(path, out, weight_type=unsigned)
    else:
        quantization.quantize_static(path, out, Reader(inputs), activation_type=unsigned, weight_type=unsigned)
    return ns.diff(path, out, inputs).verdict


@pytest.mark.parametrize("writer", ["quantize_dynamic", "quantize_static", "convert"])
def test_no_ruined_file_is_cleared_and_a_healthy_one_is_not_condemned(writer, tmp_path):
    ruined = 0
    for seed in SEEDS:
        fault = ("a massive channel", "a faint column", "a massive token", None)[seed % 4]
        path, inputs = two_layers(tmp_path / f"{seed}.onnx", seed, fault)
        verdict = verdict_on_quantised(writer, path, out := tmp_path / f"{seed}-int8.onnx", inputs)
        is_ruined = oracle.is_ruined(outputs_of(path, inputs), outputs_of(out, inputs), by_softmax=False)
        ruined += is_ruined
        assert not (is_ruined and verdict == "safe"), (seed, fault)
        assert fault or verdict != "unsafe", seed
    assert ruined >= len(SEEDS) // 4, "the faults must be real"


def fused_attention(path, inputs, gain):
    """Gives the graph, and the largest value that a kernel may hold in 16 bits."""
    weights = normal(WIDTH, 3 * WIDTH, seed=1) / 8
    weights[:, :WIDTH] *= gain * 40
    weights[:, WIDTH : 2 * WIDTH] /= gain * 40
    text = f"{SIGNATURE} {{ y = com.microsoft.Attention<num_heads = 4>(x, w, b) }}"
    peak = max(abs(batch["x"] @ weights).max() for batch in inputs)
    return written(path, text, w=weights, b=np.zeros(3 * WIDTH, np.float32)), peak


def fused_norm(path, inputs, gain):
    text = f"{SIGNATURE} {{ large = Mul(x, gain) y = LayerNormalization(large, gamma) }}"
    peak = max((gain * batch["x"]).var(-1).max() for batch in inputs)
    return written(path, text, gain=np.float32(gain), gamma=np.ones(WIDTH, np.float32)), peak


@pytest.mark.parametrize("build", [fused_attention, fused_norm])
def test_a_fused_node_is_cleared_just_if_what_it_holds_fits(build, tmp_path):
    for seed in SEEDS:
        draw = random.Random(seed)
        inputs = inputs_for(seed)
        gain = draw.uniform(500, 2000) if seed % 2 else draw.uniform(1, 30)
        path, peak = build(tmp_path / f"{seed}.onnx", inputs, gain)
        assert (peak > FP16_LARGEST) == bool(seed % 2), "the faults must be real"
        assert (ns.trace(path, inputs).verdict == "safe") == (peak < FP16_LARGEST), (seed, gain)
