"""A dashboard's worker loads a model once for all its jobs, and gives the answers that it would give anew."""

from collections import Counter

import pytest
import torch
import transformers

from numstab_core.backends.torch import torch_model
from numstab_core.base.progress import silent
from numstab_core.service import requests
from numstab_core.service.working import handlers, model_runs, opening_models
from numstab_core.service.working.kept_model import KeptModel
from tests.gguf_files import tiny_models
from tests.models import tiny
from tests.service.asking import ACCESS

INPUTS = requests.InputSpec("\n".join(tiny.words(12)))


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


def test_the_dashboard_s_plan_is_for_either_device(monkeypatch):
    asked = []
    plan_for = model_runs.plan_for
    monkeypatch.setattr(model_runs, "plan_for", lambda *args: asked.append(args[3]) or plan_for(*args))
    handlers.answer(requests.PlanRequest(requests.SourceSpec("gallery:square")), ACCESS, silent)
    assert [options.cpu_only for options in asked] == [False]
