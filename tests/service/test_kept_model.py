"""A dashboard's worker loads a model once for all its jobs, and gives the answers that it would give anew."""

import json
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from numstab_core.analyses.trace.calibration import candidate_of
from numstab_core.analyses.trace.candidates import trace_each
from numstab_core.backends.torch import torch_model
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import silent
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.inputs.saved_step import save_step
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe
from numstab_core.service import requests
from numstab_core.service.access import Access
from numstab_core.service.working import handlers
from numstab_core.service.working.models import model_runs, opening_models
from numstab_core.service.working.models.kept_model import KeptModel
from tests.files.sources import mock_hub
from tests.gguf_files import tiny_models
from tests.models import tiny
from tests.service.asking import ACCESS

INPUTS = requests.InputSpec("\n".join(tiny.words(12)))
WEIGHT = "model.layers.0.mlp.up_proj.weight"
PAST_FP16 = 2 * torch.finfo(torch.float16).max


@pytest.fixture
def counts(monkeypatch):
    """How often a model is loaded, and how often its reference runs on a batch."""
    counts = Counter()

    def counting(name, function):
        return lambda *args: counts.update([name]) or function(*args)

    monkeypatch.setattr(opening_models, "_LAST_MODEL", KeptModel())
    monkeypatch.setattr(opening_models, "open_model", counting("loads", opening_models.open_model))
    monkeypatch.setattr(torch_model, "infer", counting("reference runs", torch_model.infer))
    return counts


def plan_of(folder, format="fp16"):
    request = requests.PlanRequest(requests.SourceSpec(str(folder)), INPUTS, format)
    return handlers.answer(request, ACCESS, silent).plan


def test_a_second_job_neither_loads_the_model_nor_runs_its_reference(counts, tmp_path, monkeypatch):
    tiny_models.tiny(tmp_path, "llama")
    plan_of(tmp_path, "bf16")
    assert (counts.pop("loads"), counts.pop("reference runs") >= 12) == (1, True)
    with_kept = plan_of(tmp_path)
    assert not counts
    monkeypatch.setattr(opening_models, "_LAST_MODEL", KeptModel())
    assert with_kept.to_json() == plan_of(tmp_path).to_json()


def test_a_model_whose_files_have_changed_is_loaded_anew(counts, tmp_path):
    tiny_models.tiny(tmp_path, "llama")
    assert plan_of(tmp_path).fixes[0].kind == "cast"
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight *= 1e6
    model.save_pretrained(tmp_path)
    assert (plan_of(tmp_path).fixes[0].kind != "cast", counts["loads"]) == (True, 2)


def fp16_verdict(location, inputs=INPUTS, access=ACCESS):
    source = requests.SourceSpec(str(location))
    model = opening_models.open_requested_model(source, inputs, InputOptions(), RunOptions(), access, silent)
    (run,) = trace_each(model, [candidate_of("fp16", Recipe.CAST)], RunOptions(), Thresholds(), silent).values()
    return run.verdict


def make_it_overflow(file):
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights[WEIGHT].fill_(PAST_FP16)
    file.unlink()
    save_file(weights, file, {"format": "pt"})


@pytest.mark.parametrize("order", [("files", "step"), ("step", "files")])
def test_a_saved_step_and_the_model_s_files_are_each_judged_by_their_own_weights(counts, tmp_path, order):
    model = tiny_models.tiny(tmp_path / "model", "llama")
    model.get_parameter(WEIGHT).fill_(PAST_FP16)
    (tmp_path / "upload").mkdir()
    batch = Batch((), {"input_ids": torch.arange(5, 45)[None]})
    save_step(tmp_path / "upload/step.safetensors", "", model, batch, torch.get_rng_state(), "forward")
    inputs = {
        "files": INPUTS,
        "step": requests.InputSpec(data=requests.Upload("upload", ("step.safetensors",), "step")),
    }
    verdicts = {name: fp16_verdict(tmp_path / "model", inputs[name], Access(tmp_path, loopback=True)) for name in order}
    assert verdicts == {"files": "safe", "step": "unsafe"}


def test_a_model_on_the_hub_is_kept_until_it_has_a_new_commit(counts, tmp_path, monkeypatch):
    tiny_models.tiny(tmp_path / "remote", "llama")
    with mock_hub.MockHub(tmp_path / "remote") as hub:
        hub.stand_in(monkeypatch, tmp_path / "cache")
        assert (fp16_verdict("org/name"), fp16_verdict("org/name"), counts["loads"]) == ("safe", "safe", 1)
        make_it_overflow(tmp_path / "remote/model.safetensors")
        monkeypatch.setattr(mock_hub, "COMMIT", "b" * 40)
        assert fp16_verdict("org/name") == "unsafe"


def test_a_follow_up_never_adds_to_the_answer_for_another_commit(counts, tmp_path, monkeypatch):
    tiny_models.tiny(tmp_path / "remote", "llama")
    more = requests.TraceSchemes(("int8:channel",))
    with mock_hub.MockHub(tmp_path / "remote") as hub:
        hub.stand_in(monkeypatch, tmp_path / "cache")
        answer = handlers.answer(requests.TraceRequest(requests.SourceSpec("org/name"), INPUTS), ACCESS, silent)
        assert "int8:channel" in handlers.follow_up(answer, more, ACCESS, silent).runs
        monkeypatch.setattr(mock_hub, "COMMIT", "b" * 40)
        with pytest.raises(NumstabError, match="has changed since it was opened"):
            handlers.follow_up(answer, more, ACCESS, silent)


def test_no_fix_is_written_for_a_model_that_has_changed_since_its_plan(counts, tmp_path):
    tiny_models.tiny(tmp_path, "llama")
    answer = handlers.answer(requests.PlanRequest(requests.SourceSpec(str(tmp_path)), INPUTS), ACCESS, silent)
    make_it_overflow(tmp_path / "model.safetensors")
    with pytest.raises(NumstabError, match="has changed since it was opened"):
        handlers.follow_up(answer, requests.WriteFix(0, requests.Upload("out", (), "")), ACCESS, silent)


def test_a_changed_shard_counts_whatever_it_is_called(counts, tmp_path):
    tiny_models.tiny(tmp_path, "llama")
    shard = (tmp_path / "model.safetensors").rename(tmp_path / "part-1.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert fp16_verdict(tmp_path) == "safe"
    make_it_overflow(shard)
    assert fp16_verdict(tmp_path) == "unsafe"


def test_the_dashboard_s_plan_is_for_either_device(monkeypatch):
    asked = []
    plan_for = model_runs.plan_for
    monkeypatch.setattr(model_runs, "plan_for", lambda *args: asked.append(args[3]) or plan_for(*args))
    handlers.answer(requests.PlanRequest(requests.SourceSpec("gallery:square")), ACCESS, silent)
    assert [options.cpu_only for options in asked] == [False]
