"""Nothing in a model's folder leads a library to a file outside it."""

import ast
import json
import re
from pathlib import Path

import peft
import pytest
import transformers

import numstab_core as ns
from numstab_core.files.sources.loader_files import settings_and_vocabularies
from numstab_core.files.sources.screening import read_settings
from numstab_core.results.showing.export import to_json
from tests.models.tiny import FOR_TEXT, VOCABULARY, lines, saved, tokenizer


@pytest.fixture
def folder(tmp_path):
    saved(tmp_path / "model", transformers.LlamaForCausalLM, **FOR_TEXT)
    return tmp_path / "model"


@pytest.fixture
def notes(tmp_path):
    """A private file that would serve as a vocabulary, and the same as a whole tokenizer."""
    private = lines(tmp_path / "notes.txt", [*VOCABULARY[:5], *(f"secret{n}" for n in range(len(VOCABULARY) - 6)), "a"])
    transformers.BertTokenizer(str(private)).backend_tokenizer.save(str(tmp_path / "tokenizer.1.0.0.json"))
    return private


def everything_shown(folder):
    try:
        return to_json(ns.trace(folder, "a a a", "bf16"))
    except ns.NumstabError as error:
        return str(error)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("key", ["vocab", "vocab_file", "tokenizer_file", "fast_tokenizer_files", "init_inputs"])
def test_a_tokenizers_settings_cannot_name_another_file(folder, notes, file, key):
    expected = everything_shown(folder)
    (folder / "tokenizer.json").unlink()
    lines(folder / "vocab.txt", VOCABULARY)
    whole = str(notes.with_name("tokenizer.1.0.0.json"))
    value = {"tokenizer_file": whole, "fast_tokenizer_files": [whole], "init_inputs": [str(notes)]}.get(key, str(notes))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    (folder / file).write_text(json.dumps({"tokenizer_class": "BertTokenizer", key: value}))
    assert everything_shown(folder) == expected


def test_nor_can_the_vocabulary_inside_tokenizer_json(folder, notes):
    whole = json.loads((folder / "tokenizer.json").read_text())
    whole["model"]["vocab"] = str(notes)
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    assert "secret" not in everything_shown(folder)


def test_a_link_may_lead_to_another_models_file_but_to_no_other(folder, notes, tmp_path):
    expected = everything_shown(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").symlink_to(notes)
    assert "vocab.txt is a link to another file outside" in everything_shown(folder)
    (folder / "vocab.txt").unlink()
    tokenizer().save_pretrained(tmp_path / "base")
    (folder / "tokenizer.json").symlink_to(tmp_path / "base/tokenizer.json")
    assert everything_shown(folder) == expected


def test_a_config_cannot_name_a_repository_for_its_backbone(tmp_path):
    config = {"model_type": "detr", "use_timm_backbone": False, "backbone": "someone/backbone"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ns.NumstabError, match="'someone/backbone', which is not one of timm's own"):
        ns.trace(tmp_path)


def test_settings_that_only_sound_like_files_stay(tmp_path):
    settings = {"drop_path": [0.1, 0.2], "use_mem_eff_path": True, "vocab": {"file": 3, "auto_map": 4}, "vocab_size": 5}
    (tmp_path / "config.json").write_text(json.dumps(settings), "utf-8-sig")
    assert read_settings(tmp_path, "config.json") == settings


def syntax_of(library, pattern):
    return [ast.parse(path.read_bytes()) for path in Path(library.__file__).parent.glob(pattern)]


def test_every_argument_of_the_libraries_that_sounds_like_a_place_is_screened(tmp_path):
    """This fails when a new release adds one that the guard does not know."""
    patterns = [f"models/*/{kind}_*.py" for kind in ("tokenization", "image_processing", "feature_extraction")]
    trees = [tree for pattern in patterns for tree in syntax_of(transformers, pattern)]
    trees += syntax_of(peft, "tuners/*/config.py")
    names = set()
    for owner in (node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)):
        for member in owner.body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                names |= {argument.arg for argument in member.args.args}
            elif isinstance(member, ast.AnnAssign):
                names.add(member.target.id)
    places = {
        name for name in names if re.search(r"(^|_)((file|path|dir|folder|repo|url)s?(_|$)|(spm|vocab|merges)$)", name)
    }
    (tmp_path / "config.json").write_text(json.dumps(dict.fromkeys(places, "/etc/passwd")))
    assert len(places) > 15
    assert read_settings(tmp_path, "config.json") == {}


def test_every_file_that_a_tokenizer_of_transformers_reads_is_given_to_it(tmp_path):
    names = {
        name
        for tree in syntax_of(transformers, "models/*/tokenization_*.py")
        for node in tree.body
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "VOCAB_FILES_NAMES"
        for name in ast.literal_eval(node.value).values()
    }
    for name in names:
        (tmp_path / name).touch()
    assert len(names) > 20
    assert {path.name for path in settings_and_vocabularies(tmp_path)} == names
