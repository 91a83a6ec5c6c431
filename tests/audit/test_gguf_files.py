"""The audit of GGUF files: `diff` clears none that plain torch shows ruined, and every faithful one.

Each fault is planted twice: in the file, through the gguf library, and in a copy of the model, for the oracle.
"""

import copy
import os
import random
from functools import cache

import gguf
import numpy as np
import pytest
import torch

import numstab_core as ns
from tests.audit import oracle
from tests.gguf_files.tiny_models import VOCABULARY, altered, kl, tiny, with_vocabulary_cut

FIRST_SEED = int(os.environ.get("NUMSTAB_AUDIT_SEED", "0"))
CASES_OF_A_FAULT = max(int(os.environ.get("NUMSTAB_AUDIT_CASES", "0")) // 100, 5)
KINDS = ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3")
FORMATS = ("fp32", "fp16", "Q8_0")
LAYERS = {"attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj"}  # which llama.cpp stores as they are
FEWEST_KEPT = 400  # tokens, in a cut vocabulary. The inputs have no others.
TOKENS = torch.randint(5, FEWEST_KEPT, (4, 100), generator=torch.manual_seed(1))


def logits_of(model, tokens):
    (logits,) = oracle.outputs_of(model, [{"input_ids": tokens}])
    return logits


def rebuilt(model, config):
    other = type(model)(config).eval()
    other.load_state_dict(model.state_dict())
    return other


def wrong_rope_base(model, file, faulty_file, draw):
    config = copy.deepcopy(model.config)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rope["rope_theta"] *= draw.choice((0.001, 0.01, 100))
    altered(file, faulty_file, settings={".rope.freq_base": float(rope["rope_theta"])})
    return rebuilt(model, config)


def wrong_epsilon(model, file, faulty_file, draw):
    config = copy.deepcopy(model.config)
    config.rms_norm_eps = draw.choice((0.01, 0.1, 1.0))
    altered(file, faulty_file, settings={".attention.layer_norm_rms_epsilon": config.rms_norm_eps})
    return rebuilt(model, config)


def cut_vocabulary(model, file, faulty_file, draw):
    size = draw.choice((FEWEST_KEPT, 700, 785, 790))  # the tokenizer has 790, and the last rows only pad it
    with_vocabulary_cut(file, faulty_file, size)

    def without_those_tokens(_head, _inputs, logits):
        never = logits[..., :size].logsumexp(-1, keepdim=True) + np.log(1e-9)
        return logits.where(torch.arange(VOCABULARY) < size, never)

    other = copy.deepcopy(model)
    other.lm_head.register_forward_hook(without_those_tokens)
    return other


def swapped_tensors(model, file, faulty_file, draw):
    stored_as, name = draw.choice(list(LAYERS.items()))
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}
    first, second = (f"blk.{block}.{stored_as}.weight" for block in (0, 1))
    altered(file, faulty_file, tensors={first: lambda _: stored[second], second: lambda _: stored[first]})
    other = copy.deepcopy(model)
    one, two = (other.get_submodule(f"model.layers.{block}.{name}") for block in (0, 1))
    one.weight, two.weight = two.weight, one.weight
    return other


def damaged_tensor(model, file, faulty_file, draw):
    """Some rows are zeros, as after a download with a hole in it."""
    block = draw.randrange(2)
    names = {f"blk.{block}.{stored_as}": f"model.layers.{block}.{name}" for stored_as, name in LAYERS.items()}
    stored_as, name = draw.choice([*names.items(), ("token_embd", "model.embed_tokens")])
    other = copy.deepcopy(model)
    weight = other.get_submodule(name).weight
    count = len(weight) // draw.choice((2, 3))
    is_lost = np.isin(np.arange(len(weight)), np.arange(count) + draw.randrange(len(weight) - count))
    weight[is_lost] = 0
    altered(file, faulty_file, tensors={f"{stored_as}.weight": lambda rows: np.where(is_lost[:, None], 0, rows)})
    return other


@pytest.fixture(scope="module")
def faithful(tmp_path_factory):
    """Gives a model of some kind, its folder, and its file in some format."""

    @cache
    def model_and_file(kind, format):
        folder = tmp_path_factory.mktemp("gguf")
        model = tiny(folder / "model", kind)
        ns.convert(folder / "model", folder / "model.gguf", format, inputs="a b")
        return model, folder / "model", folder / "model.gguf"

    return model_and_file


def format_for(kind, seed):
    """So that one run of the audit writes only one file of each kind."""
    return FORMATS[(KINDS.index(kind) + seed) % len(FORMATS)]


@pytest.mark.parametrize("plant", [wrong_rope_base, wrong_epsilon, cut_vocabulary, swapped_tensors, damaged_tensor])
def test_no_ruined_file_is_cleared(faithful, tmp_path, plant):
    ruined = 0
    for number in range(CASES_OF_A_FAULT):
        draw = random.Random(f"{plant.__name__} {FIRST_SEED + number}")
        kind = KINDS[number % len(KINDS)]
        format = format_for(kind, FIRST_SEED)
        model, folder, file = faithful(kind, format)
        faulty_model = plant(model, file, tmp_path / f"{number}.gguf", draw)
        is_ruined = oracle.is_ruined([logits_of(model, TOKENS)], [logits_of(faulty_model, TOKENS)], by_softmax=True)
        ruined += is_ruined

        given = TOKENS[:, : draw.choice((1, 100))]  # one token hides a wrong RoPE, and the oracle sees them all
        run = ns.diff(folder, tmp_path / f"{number}.gguf", {"input_ids": given})
        case = f"case {number} from seed {FIRST_SEED}: {kind} in {format}, on {given.shape[1]} tokens"
        assert not (is_ruined and run.verdict == "safe"), case
        if format != "Q8_0":  # whose own rounding the oracle leaves out
            true_kl = kl(logits_of(model, given), logits_of(faulty_model, given))
            assert run.details["output"]["kl"] == pytest.approx(true_kl, rel=0.02, abs=1e-4), case
    assert ruined > CASES_OF_A_FAULT / 3, "the faults must be real"


@pytest.mark.parametrize("kind", KINDS)
def test_a_faithful_file_raises_no_alarm(faithful, kind):
    _, folder, file = faithful(kind, format_for(kind, FIRST_SEED))
    run = ns.diff(folder, file, {"input_ids": TOKENS})
    assert run.verdict == "safe", run.text(verbose=True)
