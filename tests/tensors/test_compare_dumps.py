"""Dumps of a run: noise builds up, and a fault is where error is added."""

import zipfile

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import numstab_core as ns
from numstab_core.examples.dumping import DUMP_OUTPUTS_CODE
from numstab_core.results.showing.kinds import headline
from numstab_core.rules.patterns import how_it_differs
from tests.analyses.diff import ports

exec(DUMP_OUTPUTS_CODE, snippet := {})  # noqa: S102


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    path = tmp_path_factory.mktemp("dumps") / "dump.pt"

    def dump(model, **inputs):
        snippet["dump"](model, path, **inputs)
        return torch.load(path)

    return dump


@pytest.fixture(scope="module")
def gpt2(hub_model, dumped):
    folder = hub_model("distilbert/distilgpt2")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(
        "By morning the pond was frozen, and the ducks had gone.", return_tensors="pt"
    )

    def run(dtype=torch.float32, attention="eager", change=lambda model: None):
        model = transformers.AutoModel.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        change(model)
        return dumped(model, input_ids=ids.input_ids)

    return run(), run


def widened(dump):
    return {name: value.float() for name, value in dump.items()}


@pytest.mark.parametrize("how", [{"dtype": torch.float16}, {"dtype": torch.bfloat16}, {"attention": "sdpa"}])
def test_a_sound_run_is_safe_and_a_planted_relu_is_the_one_fault(gpt2, how):
    reference, run = gpt2
    for stored in (dict, widened):
        sound = ns.compare(reference, stored(run(**how)))
        assert (sound.verdict, sound.details["first_divergence"], sound.findings) == ("safe", None, ())
    assert "taken for activations" in sound.evidence
    faulty = ns.compare(reference, run(**how, change=lambda model: setattr(model.h[3].mlp, "act", torch.nn.ReLU())))
    assert headline(faulty) == "They first diverge at h.3.mlp.act."
    assert [finding.kind for finding in faulty.findings if finding.kind != "output"] == ["divergence", "inherited"]
    assert ns.compare(reference, run(**how), treat_as="weights").verdict != "safe"


def test_one_stale_token_in_a_thousand_is_found(dumped):
    def stale(module, args, result):
        result[:, -1] = result[:, -2]

    model, ids = ports.llama(), torch.randint(70, (1, 1024), generator=torch.manual_seed(0))
    port = ports.planted(model).bfloat16()
    port.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq  # in bf16, that would be a fault too
    reference = dumped(model, input_ids=ids)
    assert ns.compare(reference, dumped(port, input_ids=ids)).details["first_divergence"] is None
    port.model.layers[1].register_forward_hook(stale)
    run = ns.compare(reference, dumped(port, input_ids=ids))
    assert (run.details["first_divergence"], "1023 of 1,024" in run.findings[0].message) == (
        "model.layers.1",
        True,
    )


def test_logits_alone_may_carry_a_whole_runs_error_and_square_matrices_are_weights():
    model = ports.llama()
    sides = [{"logits": each(**ports.INPUTS).logits} for each in (model, ports.planted(model).bfloat16())]
    assert ns.compare(*sides).verdict == "safe"
    weights = {f"arr_{n}": torch.randn(64, 64) for n in range(4)}
    assert ns.compare(weights, {name: (x * 1.02).bfloat16() for name, x in weights.items()}).verdict == "risky"


def as_folder(dump, path):
    path.mkdir()
    for name, value in dump.items():
        np.save(path / f"{name}.npy", value.numpy())
    return path


def as_zip(dump, path, order=list):
    as_folder(dump, path)
    with zipfile.ZipFile(packed := path.with_suffix(".zip"), "w") as archive:
        for name in order(dump):
            archive.write(path / f"{name}.npy", f"{name}.npy")
    return packed


def as_safetensors(dump, path):
    save_file({name: value.contiguous() for name, value in dump.items()}, file := path.with_suffix(".safetensors"))
    return file


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("fault", [ports.activation, ports.transposed, ports.missing_bias, ports.scaled_result])
@pytest.mark.parametrize(
    ("store", "is_inferred"),
    [
        (as_zip, False),
        (as_folder, True),
        (as_safetensors, True),
        (lambda *at: as_zip(*at, lambda names: sorted(names)[::-1]), True),
    ],
)
def test_every_container_names_the_same_place(dumped, tmp_path, store, is_inferred, fault, dtype):
    model = ports.llama()
    sides = dumped(model, **ports.INPUTS), dumped(ports.planted(model, fault).to(dtype), **ports.INPUTS)
    expected = ns.compare(*sides).details["first_divergence"]
    run = ns.compare(store(sides[0], tmp_path / "a"), store(sides[1], tmp_path / "b"))
    assert run.details["first_divergence"] == expected is not None
    assert ("was inferred" in run.evidence) == is_inferred


def steps(noise, count=8):
    values = np.random.default_rng(0).normal(size=(2, count, 1, 16, 32)).astype(np.float32)
    return ({f"step.{n}": values[0, n] + level * values[1, n] * noise(n) for n in range(count)} for level in (0, 1))


def test_error_that_only_builds_up_is_no_fault_until_the_last_output_is_too_far_off():
    mild, far = (ns.compare(*steps(lambda n: 3e-3 * 2.0**n, count), format="bf16") for count in (4, 7))
    assert (mild.verdict, far.verdict, far.details["first_divergence"]) == ("safe", "risky", None)
    assert "step.6 is too far off" in headline(far)


def test_the_headline_leads_with_a_shared_nan_or_another_shape():
    reference, candidate = steps(lambda n: 0)
    turned = candidate | {"step.3": candidate["step.3"].transpose(0, 2, 1)}
    assert "step.3: its shape is [1, 16, 32] in the reference, [1, 32, 16]" in headline(ns.compare(reference, turned))
    assert "transposed" in headline(ns.compare(reference, turned))
    for dump in (reference, candidate):
        for name in list(dump)[5:]:
            dump[name][0, 0, 0] = np.nan
    run = ns.compare(reference, candidate)
    assert (headline(run), [f.kind for f in run.findings]) == ("Both hold NaN, first in step.5.", ["nan"])


@pytest.mark.parametrize("renames", [["step.=blk_"], {"blk_": "step."}])
def test_names_match_through_a_map_either_way_and_without_a_batch_axis(renames):
    reference, candidate = steps(lambda n: 0)
    run = ns.compare(reference, {name.replace("step.", "blk_"): x[0] for name, x in candidate.items()}, map=renames)
    assert (run.verdict, len(run.table)) == ("safe", 8)
    with pytest.raises(ns.NumstabError, match="OLD=NEW"):
        ns.compare(reference, candidate, map=["step"])


def changed_at(place):
    def change(x):
        x = x.copy()
        x[place] += np.random.default_rng(1).normal(size=x[place].shape)
        return x

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x * 0.125, "times 0.125"),
        (lambda x: x + 3, "plus 3."),
        (lambda x: x.swapaxes(0, 1), "transposed, in axes 0 and 1"),
        (lambda x: np.roll(x, 1, 1), "shifted one position later, along axis 1"),
        (lambda x: x[..., np.random.default_rng(2).permutation(64)], "permuted along the last axis"),
        (
            lambda x: x.reshape(12, 12, 4, 2, 8).swapaxes(3, 4).reshape(x.shape),
            "interleaved pairs exchanged, in blocks of 16",
        ),
        (lambda x: x + np.arange(64) / 9, "as a bias would give"),
        (changed_at(np.s_[:, 9:]), "only at indices 9 to 11 of 12 along axis 1."),
        (changed_at(np.s_[..., 16:32]), "16 to 31 of 64 (block 1 of 4, as one head would be)"),
        (changed_at(np.s_[:]), ""),
    ],
)
def test_how_a_tensor_differs_is_told_through_fp16s_noise(change, words):
    x = np.random.default_rng(0).normal(size=(12, 12, 64))
    found = how_it_differs(x, change(x).astype(np.float16))
    assert words in found if words else not found
