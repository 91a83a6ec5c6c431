"""A conversion carries over all that its source needs to load, or says what it did not. It carries nothing else."""

import json
import os
import resource

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import numstab_core as ns
from numstab_core.files.writers.destination import draft_for
from tests.analyses.onnx import building
from tests.files.reading import sample
from tests.models.tiny import FOR_TEXT, lines, saved, tokenizer, words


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
    with draft_for(tmp_path / "running") as draft:
        (draft / "file").touch()
        ns.convert({"w": sample(4, 4)}, tmp_path / "out", "bf16")
    assert names_in(tmp_path) == {"running/file", "out/model.safetensors"}


PRIVATE = (".secrets/gcp.json", ".env", "hf_token.txt", "train_data.json", "train.py", "params.json", "license_key.txt",
           "wandb/run-1/files/config.json", "notes/README.md", "configuration.py", "license_server.txt",
           "01_Data/config.json")  # fmt: skip


@pytest.fixture
def llama(tmp_path):
    saved(tmp_path / "llama", transformers.LlamaForCausalLM, **FOR_TEXT | {"initializer_range": 0.02})
    return tmp_path / "llama"


WRITERS = {
    "bf16": lambda source, destination: ns.convert(source, destination, "bf16"),
    "int8": lambda source, destination: ns.convert(source, destination, "int8:channel"),
    "quantize": lambda source, destination: ns.quantize(source, destination, "int8:channel", inputs=words(6)),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@each_writer
def test_only_what_a_loader_needs_is_published_and_the_rest_is_named(write, llama, tmp_path):
    needed = names_in(llama) | {"NOTICE.txt"}
    for name in (*PRIVATE, "NOTICE.txt"):
        (llama / name).parent.mkdir(parents=True, exist_ok=True)
        (llama / name).write_text('{"key": "hunter2"}' if name in PRIVATE else "Ours")
    torch.save({"features": sample(4, 4)}, llama / "wandb/run-1/files/model.pt")
    (llama / "LICENSE").symlink_to(lines(tmp_path / "key", ["hunter2"]))
    notes = " ".join(write(llama, tmp_path / "out").notes)
    assert names_in(tmp_path / "out") - {"README.md"} == needed
    published = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert [word for word in (b"hunter2", b"hf_token", b"features") if word in published] == []
    assert [name for name in (*PRIVATE, "LICENSE") if name.partition("/")[0] not in notes] == []


def test_a_hub_snapshots_own_blobs_are_carried_and_no_others(llama, tmp_path):
    repository = tmp_path / "hub/models--org--llama"
    for folder in (repository / "blobs", repository / "snapshots/abc", tmp_path / "hub/models--org--private/blobs"):
        folder.mkdir(parents=True)
    names = names_in(llama)
    for number, name in enumerate(names):
        (llama / name).rename(repository / f"blobs/{number}")
        (repository / "snapshots/abc" / name).symlink_to(f"../../blobs/{number}")
    (repository / "snapshots/abc/LICENSE").symlink_to(lines(tmp_path / "hub/models--org--private/blobs/0", ["secret"]))
    ns.convert(repository / "snapshots/abc", tmp_path / "out", "bf16")
    assert names_in(tmp_path / "out") == names


def test_a_models_own_code_is_carried_with_what_it_imports(llama, tmp_path):
    config = json.loads((llama / "config.json").read_text()) | {"auto_map": {"AutoModel": "mine.Model"}}
    (llama / "config.json").write_text(json.dumps(config))
    for name, code in {
        "mine": "from .rope import turn",
        "rope": "from . import kernels",
        "kernels": "",
        "train": "",
    }.items():
        (llama / f"{name}.py").write_text(code)
    ns.convert(llama, tmp_path / "out", "bf16")
    assert {path.stem for path in (tmp_path / "out").glob("*.py")} == {"mine", "rope", "kernels"}


@pytest.mark.parametrize("earlier", ["bf16", "model_bf16.safetensors"])
@pytest.mark.parametrize("format", ["int8:channel", "fp16"])
def test_an_earlier_conversion_inside_the_source_changes_nothing(llama, tmp_path, earlier, format):
    formats = {"*": format, "model.layers.0.mlp.up_proj.weight": "keep"}
    ns.convert(llama, tmp_path / "before", formats)
    ns.convert(llama, llama / earlier, "bf16")
    assert earlier in " ".join(ns.convert(llama, tmp_path / "after", formats).notes)
    assert names_in(tmp_path / "after") == names_in(tmp_path / "before")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("before", "after")))


@pytest.mark.parametrize("format", ["int8:channel", "fp32"])
def test_a_dense_step_keeps_its_weights(llama, tmp_path, format):
    (llama / "2_Dense").mkdir()
    (llama / "2_Dense/config.json").write_text("{}")
    save_file(dense := {"linear.weight": sample(4, 32)}, llama / "2_Dense/model.safetensors")
    ns.convert(llama, tmp_path / "out", format)
    assert names_in(tmp_path / "out") == names_in(llama)
    torch.testing.assert_close(load_file(tmp_path / "out/2_Dense/model.safetensors"), dense)


@each_writer
def test_an_empty_folder_is_filled_and_not_replaced(write, llama, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir(mode=0o700)
    monkeypatch.chdir(tmp_path / "out")
    write(llama, ".")
    assert set(os.listdir()) - {"README.md"} == names_in(llama)
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


@each_writer
def test_a_disk_that_takes_no_more_gives_a_message_and_leaves_nothing(write, llama, tmp_path):
    write(llama, tmp_path / "first")  # which compiles the kernels, whose cache is on disk too
    (tmp_path / "out").mkdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, limits[1]))
    try:
        with pytest.raises(ns.NumstabError, match=r"out cannot be written: .*File too large"):
            write(llama, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "out") == []


def test_a_graph_with_external_data_keeps_its_name_in_another_folder(tmp_path, monkeypatch):
    graph, inputs = building.rms_norm(tmp_path / "model.onnx", 1), [{"x": building.normal(4, 16)}]
    monkeypatch.chdir(tmp_path)
    onnx.save_model(onnx.load(graph), graph, save_as_external_data=True, location="model.onnx.data")
    monkeypatch.setattr("numstab_core.exporters.onnx.graph_writer._MOST_IN_ONE_FILE", 0)
    ns.convert("model.onnx", "out/model.onnx", "fp32", inputs=inputs)
    assert names_in(tmp_path / "out") == {"model.onnx", "model.onnx.data"}
    np.testing.assert_equal(*(building.evaluated(path, inputs[0]) for path in (graph, tmp_path / "out/model.onnx")))


def test_a_processors_second_tokenizer_and_a_steps_code_are_carried(llama, tmp_path):
    tokenizer().save_pretrained(llama / "qformer_tokenizer")
    (llama / "modules.json").write_text('[{"path": "", "type": "custom_st.Transformer"}]')
    for name in ("custom_st.py", "MODEL_LICENSE", "LICENSE.rst"):
        (llama / name).touch()
    ns.convert(llama, tmp_path / "out", "bf16")
    assert names_in(tmp_path / "out") == names_in(llama)


def test_data_beside_a_model_without_a_config_stays_behind(tmp_path):
    (tmp_path / "run/data").mkdir(parents=True)
    for name in ("model.pt", "optimizer.pt"):
        torch.save({name: sample(4, 4)}, tmp_path / "run" / name)
    np.savez(tmp_path / "run/data/train.npz", x=np.ones(3))
    assert "data/ and optimizer.pt" in " ".join(ns.convert(tmp_path / "run", tmp_path / "out").notes).replace(
        ",", " and"
    )
    assert names_in(tmp_path / "out") == {"model.safetensors"}
