import math

import numpy as np
import pytest
import torch
import transformers

import numstab_core as ns
from numstab_core.charts.verdict_chart import error_axis
from numstab_core.results.showing.format_rows import format_rows, rows_of_traces
from numstab_core.results.showing.recommendation import recommend

VALUES = np.random.default_rng(0).normal(size=(64, 64)).astype("f4")


@pytest.mark.parametrize(
    ("tensors", "headline"),
    [
        ({"fc.weight": VALUES}, "Risky in 4 bits. The weights fit fp16 and int8:channel."),
        ({"fc.weight": VALUES * 1e5}, "Unsafe in fp16. The weights fit bf16 and int8:channel."),
        ({"fc.output": VALUES * 1e5}, "Unsafe in fp16. The values fit bf16."),
        ({"fc.weight": VALUES * np.nan}, "Unsafe in every format."),
    ],
)
def test_the_worst_news_comes_first_and_only_what_is_safe_is_advised(tensors, headline):
    run = ns.scan(tensors, "fp16,bf16,int8:channel,int4:group64")
    assert recommend(format_rows(run), run).headline == headline


@pytest.fixture(scope="module")
def t5_runs():
    """Like flan-t5, it overflows in the one layer that from_pretrained keeps in fp32."""
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with torch.no_grad():
        feed_forward = model.encoder.block[0].layer[1].DenseReluDense
        feed_forward.wi.weight *= 300
        feed_forward.wo.weight *= 1000
    ids = torch.randint(64, (8, 16))
    inputs = {"input_ids": ids, "decoder_input_ids": ids}
    runs = {f"{recipe} fp16": ns.trace(model, inputs, "fp16", recipe) for recipe in ("cast", "load")}
    return model, runs | {"int8:channel": ns.trace(model, inputs, "int8:channel")}


def test_a_recipe_that_is_safe_is_advised_with_its_code(t5_runs):
    runs = {name: run for name, run in t5_runs[1].items() if "fp16" in name}
    recommendation = recommend(rows_of_traces(runs), runs["cast fp16"])
    assert recommendation.headline == "Unsafe in fp16 after a plain cast. Load it in fp16."
    assert "DenseReluDense.wo" in recommendation.cause
    assert [step.code for step in recommendation.steps] == ["from_pretrained(..., dtype=torch.float16)"]


def test_each_row_has_the_size_of_the_model_in_its_formats(t5_runs):
    model, runs = t5_runs
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    kept = sum(size for name, size in sizes.items() if ".wo." in name)
    layers = [
        layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and name != "lm_head"
    ]
    saved = sum(3 * layer.weight.numel() - 4 * layer.out_features for layer in layers)
    total = sum(sizes.values())
    assert [row.bytes_after for row in rows_of_traces(runs)] == [2 * total, 2 * total + 2 * kept, 4 * total - saved]


def test_the_shared_axis_has_each_row_s_kl_and_the_limits(t5_runs):
    runs = t5_runs[1]
    axis = error_axis(rows_of_traces(runs), runs["load fp16"].thresholds)
    assert 10 ** axis.positions[1] == pytest.approx(runs["load fp16"].details["output"]["kl"])
    assert (axis.risky, axis.unsafe) == (math.log10(5e-3), math.log10(0.1))
