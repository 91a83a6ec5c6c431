"""Block by block, with deferred weights, a trace finds what it does with the whole model in memory."""

import gc
import math

import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch import devices, memory, recording
from numstab_core.backends.torch.interception.recorded import keeping
from numstab_core.backends.torch.weights import lazy_tensors
from numstab_core.examples.transformer import load_example
from tests.models.tiny import FOR_TEXT, SMALL, saved

IDS = torch.randint(5, 70, (2, 12), generator=torch.manual_seed(0))


class Leaky(nn.Module):
    """It writes to its input, draws random numbers, and hands on a value beside its result."""

    def __init__(self):
        super().__init__()
        self.linear, self.drop, self.calls = nn.Linear(16, 16), nn.Dropout(0.3), 0

    def forward(self, x, aside):
        aside.append(inner := self.linear(x.relu_()))
        return x + self.drop(inner.tanh())


class Counting(Leaky):
    def forward(self, x, aside):
        self.calls += 1
        return super().forward(x, aside) * self.calls


class Stack(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(3))

    def forward(self, x):
        aside = []
        for block in (*self.blocks, self.blocks[0]):
            x = block(x * 1.1, aside)
        return x + sum(aside)


def hugging_face(kind, inputs, **settings):
    return lambda: (kind(kind.config_class(**settings)).eval(), inputs)


CASES = {
    "an overflow": lambda: ((subject := load_example(True)).module, [batch.args for batch in subject.batches[:2]]),
    "side channels": lambda: (Stack(Leaky), torch.randn(8, 16)),
    "a block with state": lambda: (Stack(Counting), torch.randn(8, 16)),
    "a cache": hugging_face(transformers.LlamaForCausalLM, IDS, **FOR_TEXT),
    "experts": hugging_face(transformers.MixtralForCausalLM, IDS, **FOR_TEXT, num_key_value_heads=2, use_cache=False),
    "a shared bias": hugging_face(
        transformers.T5ForConditionalGeneration,
        {"input_ids": IDS, "labels": IDS, "use_cache": False},
        vocab_size=70,
        d_model=32,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "convolutions": hugging_face(
        transformers.ResNetModel, torch.ones(1, 3, 32, 32).cumsum(-1).sin(), hidden_sizes=[8, 8], depths=[2, 1]
    ),
}


def in_mode(monkeypatch, whole):
    monkeypatch.setattr(recording, "KEPT_BYTES", math.inf if whole else 0)
    monkeypatch.setattr(lazy_tensors, "FEWEST_LAZY_ELEMENTS", math.inf if whole else 0)
    if whole:  # and no experiment starts part of the way through
        monkeypatch.setattr(
            "numstab_core.backends.torch.interception.recorded.block_calls.repeated_blocks", lambda model: []
        )


@pytest.mark.parametrize(("format", "recipe"), [("fp16", "cast"), ("bf16", "autocast")])
@pytest.mark.parametrize("case", CASES)
def test_findings_and_shares_agree_with_a_whole_model_run(case, format, recipe, monkeypatch):
    torch.manual_seed(0)
    (model, inputs), runs, recordings = CASES[case](), [], []
    record = recording.RecordedReference
    monkeypatch.setattr(recording, "RecordedReference", lambda *a: recordings.append(record(*a)) or recordings[-1])
    for whole in (False, True):
        in_mode(monkeypatch, whole)
        runs.append(ns.trace(model, inputs, format, recipe))
    assert {block.dropped for block in recordings[0].blocks} == {case != "a block with state"}
    assert not recordings[-1].blocks
    found, expected = ([(f.kind, f.name) for f in run.findings] for run in runs)
    assert (runs[0].verdict, found) == (runs[1].verdict, expected)
    assert runs[0].table["share"].sum() == pytest.approx(1)
    columns = ["name", "share", "peak", "sqnr_db"]
    pd.testing.assert_frame_equal(*(run.table[columns] for run in runs), rtol=0.02, atol=0.005)


def test_a_plan_is_the_same_block_by_block(monkeypatch):
    model, batches = CASES["an overflow"]()
    plans = []
    for whole in (False, True):
        in_mode(monkeypatch, whole)
        plans.append([(fix.code, fix.met, fix.bytes) for fix in ns.plan(model, batches).fixes])
    assert plans[0] == plans[1]
    assert plans[0][0][1]


def test_only_one_dropped_block_is_in_memory_at_a_time(monkeypatch):
    in_mode(monkeypatch, whole=False)
    blocks, most, begin = [], [], keeping.ValueKeeper.run_block

    def noting(keeper, *arguments):
        result = begin(keeper, *arguments)
        blocks[:] = keeper.blocks
        return result

    monkeypatch.setattr(keeping.ValueKeeper, "run_block", noting)
    held = lambda *_: most.append(sum(any(k.value is not None for k in block.kept) for block in blocks))  # noqa: E731
    ns.trace(*CASES["a cache"](), progress=held)
    assert (len(blocks), max(most)) == (2, 1)


def reference_values():
    gc.collect()
    return sum(type(each) is keeping.ReferenceValue for each in gc.get_objects())


@pytest.mark.parametrize("whole", [False, True])
def test_nothing_of_the_reference_outlives_its_trace(monkeypatch, whole):
    in_mode(monkeypatch, whole)
    before = reference_values()
    ns.trace(*CASES["side channels"]())
    assert reference_values() <= before


def test_a_model_too_large_to_copy_writes_the_same_text(tmp_path, monkeypatch):
    saved(tmp_path, transformers.LlamaForCausalLM, **FOR_TEXT)
    copied = ns.trace(tmp_path, "some words").details["generated"]
    in_mode(monkeypatch, whole=False)
    monkeypatch.setattr(memory, "COPIED_BYTES", 0)
    assert ns.trace(tmp_path, "some words").details["generated"] == copied


def test_an_experiment_starts_at_the_block_of_its_op():
    torch.manual_seed(0)
    model, calls = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))), []
    model[3][0].bias.data += 300
    model[3][1] = nn.LayerNorm(16)
    for index, block in enumerate(model):
        block[0].register_forward_hook(lambda *_, index=index: calls.append(index))
    run = ns.trace(model, torch.randn(8, 16), "bf16")
    assert run.table.query("share_basis == 'measured'")["name"].tolist() == ["3.0.linear"]
    whole = [0, 1, 2, 3]
    assert calls == [*whole * 2, 3, *whole * 3]  # the reference, the candidate, the experiment, and three remedies


@pytest.fixture
def seven_billion(tmp_path, monkeypatch):
    """Its config alone, on a machine with 8 GB free."""
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 8e9}))
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    return tmp_path


def test_what_will_not_fit_is_refused_before_the_weights_are_looked_for_with_what_would(seven_billion):
    def ids(count):
        return {"input_ids": torch.zeros(1, count, dtype=torch.long)}

    with pytest.raises(ns.NumstabError, match=r"6,738,415,616 parameters.*8 GB is free.*without gradients, takes"):
        ns.trace(seven_billion, backward=True)
    with pytest.raises(ns.NumstabError, match=r"32,000 tokens.* up to ([\d,]+) tokens would fit") as refusal:
        ns.trace(seven_billion, ids(32_000))
    most = int(str(refusal.value).split("up to ")[1].split()[0].replace(",", ""))
    with pytest.raises(ns.NumstabError, match="would fit"):
        ns.trace(seven_billion, ids(most + 1))
    with pytest.raises(ns.NumstabError, match=r"weights|tensor|no file"):
        ns.trace(seven_billion, ids(most))


def test_a_checkpoint_of_mixed_types_is_the_reference_as_it_is_stored(tmp_path):
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SMALL, vocab_size=4000)).bfloat16()
    model.pooler.float().dense.bias.data += 1 + 2**-12  # which bf16 cannot hold
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    stored, passed = (ns.trace(given, {"input_ids": IDS}).table for given in (tmp_path, model.eval().float()))
    pd.testing.assert_frame_equal(stored[["name", "peak"]], passed[["name", "peak"]], rtol=1e-5)
