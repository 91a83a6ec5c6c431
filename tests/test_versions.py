"""A feature that needs a newer library says so at once. `make test-floors` runs this against real old releases."""

import shutil
import tomllib
from pathlib import Path

import pytest
import transformers

import numstab_core as ns
from numstab_core.base.extras import TESTED_VERSIONS, check_versions
from tests import floors
from tests.cli.driving import numstab
from tests.models.tiny import FOR_TEXT, saved

ROOT = Path(__file__).parents[1]
OLDEST = dict(pin.split("==") for pin in (*floors.floors(), *floors.OF_THAT_TIME))


def pretend(monkeypatch, versions):
    monkeypatch.setattr("numstab_core.base.extras._installed_version", versions.get)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A folder, in an environment that is at the floors, or claims to be."""
    saved(tmp_path / "model", transformers.LlamaForCausalLM, **FOR_TEXT)
    if transformers.__version__ != OLDEST["transformers"]:
        pretend(monkeypatch, OLDEST)
    return tmp_path / "model"


def with_file(folder, name, text):
    (folder / name).write_text(text)
    return folder


FEATURES = {
    "Writing a quantised model": [
        lambda model: ns.quantize("nobody/nothing", model.with_name("out"), "int8:channel"),
        lambda model: ns.convert(model, model.with_name("out"), "int8:channel"),
    ],
    "Decoding with a cache": [lambda model: ns.diff(model, inputs="some words", itself="cached")],
    "Opening a PEFT adapter": [lambda model: ns.trace(with_file(model, "adapter_config.json", "{}"))],
    "Opening a model with a separate backbone": [
        lambda model: ns.trace(with_file(model, "config.json", '{"model_type": "llama", "backbone": "nobody/nothing"}'))
    ],
    "Running a quantised checkpoint": [
        lambda model: ns.diff(model, shutil.copy(model / "model.safetensors", model.with_name("bare.safetensors")))
    ],
}


@pytest.mark.parametrize(("feature", "use"), [(name, use) for name, uses in FEATURES.items() for use in uses])
def test_a_refusal_names_the_feature_both_versions_and_the_command(model, feature, use):
    with pytest.raises(ns.NumstabError) as refusal:
        use(model)
    needed, found = TESTED_VERSIONS["transformers"], OLDEST["transformers"]
    parts = (
        feature,
        f"transformers {needed} or newer",
        f"transformers {found}",
        "pip install",
        f'"transformers>={needed}"',
    )
    assert [part for part in parts if part not in str(refusal.value)] == []
    assert not model.with_name("out").exists()


def test_the_command_refuses_too(model):
    result = numstab("quantize", model, model.with_name("out"), "--bits", "5")
    assert (result.exit_code, "compressed-tensors>=" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("version", "found"),
    [("2.9.1+cu128", "torch 2.9.1"), ("", "no torch"), ("2.13.0a0+nv26.04", None), ("2.100.0", None), ("3.0", None)],
)
def test_versions_are_compared_as_numbers(monkeypatch, version, found):
    pretend(monkeypatch, {"torch": version})
    monkeypatch.setitem(TESTED_VERSIONS, "torch", "2.13.0")
    if found:
        with pytest.raises(ns.NumstabError, match=f"this environment has {found}"):
            check_versions("It", "torch")
    else:
        assert check_versions("It", "torch") is None


def test_the_extras_install_what_the_refusals_ask_for():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert (
        dict(own.partition(",")[0].split(">=") for name in floors.RECENT_EXTRAS for own in extras[name])
        == TESTED_VERSIONS
    )


def test_the_manual_states_each_floor():
    text = (ROOT / "docs/installing.md").read_text()
    stated = [
        f"{name} {version}"
        for name, version in (*(pin.split("==") for pin in floors.floors()), *TESTED_VERSIONS.items())
    ]
    assert [each for each in stated if each not in text] == []
