"""A conversion carries over all that its source needs to load, or says what it did not."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import numstab_core as ns
from numstab_core.files.writers.destination import drafting
from tests.files.reading import sample


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.dec = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.dec.weight = self.enc.weight


def test_a_tied_weight_of_a_whole_saved_module(tmp_path):
    torch.save(model := Tied(), tmp_path / "m.pt")
    ns.convert(tmp_path / "m.pt", tmp_path / "out.safetensors", "bf16")
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), dict(model.bfloat16().state_dict()))


def test_one_state_under_two_keys(tmp_path):
    state = Tied().state_dict()
    torch.save({"model": state, "ema": state}, tmp_path / "m.pt")
    ns.convert(tmp_path / "m.pt", tmp_path / "out.safetensors", "bf16")
    assert set(load_file(tmp_path / "out.safetensors")) == {f"{top}.{key}" for top in ("model", "ema") for key in state}


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["", "0_Transformer/"])
def model(tmp_path, request):
    """As sentence-transformers saves it, now and formerly."""
    texts = {
        f"{request.param}config.json": '{"model_type": "bert"}',
        "modules.json": "[]",
        "1_Pooling/config.json": "{}",
    }
    for name, text in (texts | dict.fromkeys(("chat_template.jinja", "modeling.py", "LICENSE"), "text")).items():
        (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).write_text(text)
    save_file({"fc.weight": sample(4, 4)}, tmp_path / "model" / request.param / "model.safetensors")
    return tmp_path / "model"


def test_a_models_folder_keeps_its_form(model, tmp_path):
    assert ns.convert(model, tmp_path / "out", "bf16").notes == ()
    assert names_in(tmp_path / "out") == names_in(model)
    configs = [json.loads(path.read_text()) for path in (tmp_path / "out").rglob("config.json")]
    assert sorted(configs, key=len) == [{}, {"model_type": "bert", "dtype": "bfloat16"}]


def test_what_is_not_carried_over_is_named(model, tmp_path):
    (model / "vocabulary.trie").write_text("a b c")
    assert "vocabulary.trie" in " ".join(ns.convert(model, tmp_path / "out", "bf16").notes)
    assert "1_Pooling/config.json" in " ".join(ns.convert(model, tmp_path / "out.safetensors", "bf16").notes)


def test_the_draft_of_a_killed_conversion_is_removed_and_a_running_ones_is_not(tmp_path):
    (tmp_path / "numstab-draft-killed/draft").mkdir(parents=True)
    (tmp_path / "numstab-draft-killed/lock").touch()
    with drafting(tmp_path / "running") as draft:
        (draft / "file").touch()
        ns.convert({"w": sample(4, 4)}, tmp_path / "out", "bf16")
    assert names_in(tmp_path) == {"running/file", "out/model.safetensors"}
