import json
import unicodedata
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import numstab_core as ns
from tests.files.reading import EVERY_TYPE, assert_holds, read, sample

TENSORS = {"a.weight": sample(2, 3), "b.weight": sample(4, 3)}


def write_shards(folder, stem="model", index=True):
    names = {key: f"{stem}-0000{i}-of-00002.safetensors" for i, key in enumerate(TENSORS, 1)}
    for key, name in names.items():
        save_file({key: TENSORS[key]}, folder / name)
    if index:
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return [folder / name for name in names.values()]


def test_safetensors_of_every_type(tmp_path):
    save_file(EVERY_TYPE | {"ids": torch.arange(2)}, tmp_path / "m.safetensors", {"format": "pt"})
    assert_holds(tmp_path / "m.safetensors", EVERY_TYPE)


@pytest.mark.parametrize("index", [True, False])
def test_shards_open_as_one_from_their_folder_index_or_list(tmp_path, index):
    shards = write_shards(tmp_path, index=index)
    for source in (tmp_path, shards, *tmp_path.glob("*.json"), list(tmp_path.iterdir())):
        assert_holds(source, TENSORS)


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard_is_named(tmp_path, index):
    first, second = write_shards(tmp_path, index=index)
    second.unlink()
    with pytest.raises(ns.NumstabError, match=f"{second.name} is missing"):
        ns.scan(tmp_path)
    assert "one shard of 2" in ns.scan(first).evidence


def test_case_spaces_and_accents_make_no_difference(tmp_path):
    write_shards(tmp_path, "mon modèle")
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(unicodedata.normalize("NFD", path.name.upper())))
    assert_holds(tmp_path, TENSORS)


def test_an_index_can_name_nothing_outside_its_folder(tmp_path):
    save_file(TENSORS, tmp_path / "outside.safetensors")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/m.index.json").write_text(json.dumps({"weight_map": {"a": "../outside.safetensors"}}))
    with pytest.raises(ns.NumstabError, match="is missing"):
        ns.scan(tmp_path / "in")


def test_a_model_folder_counts_its_weights_once(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    torch.save(TENSORS, tmp_path / "pytorch_model.bin")
    torch.save({"lr": 0.1}, tmp_path / "training_args.bin")
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5")
    (tmp_path / "config.json").write_text("{}")
    assert_holds(tmp_path, TENSORS)
    assert {skipped.name for skipped in ns.scan(tmp_path).skipped} == {"pytorch_model.bin", "training_args.bin"}


@pytest.mark.parametrize(
    "pattern", ["step-{}.pt", "checkpoint-{}/model.pt", "epoch=1-step={}.ckpt", "iter_{:07}/mp_rank_00/model.pt"]
)
def test_checkpoints_of_one_run_become_steps(tmp_path, pattern):
    for step in (500, 1000, 10000):
        (path := tmp_path / pattern.format(step)).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"w": torch.tensor([step * 100.0])}, path)
    run = ns.scan(tmp_path, "fp16")
    assert run.table[["step", "name", "verdict"]].to_numpy().tolist() == [
        [500, "w", "risky"],
        [1000, "w", "unsafe"],
        [10000, "w", "unsafe"],
    ]
    assert [(f.kind, f.step) for f in run.findings] == [("overflow", 1000), ("headroom", 500)]


def test_unrelated_files_keep_apart_and_loose_arrays_are_named_by_file(tmp_path):
    for name in ("student", "teacher"):
        torch.save({"w": sample(2)}, tmp_path / f"{name}.pt")
    for layer in (1, 2):
        np.save(tmp_path / f"layer_{layer}.npy", np.ones(2))
    assert set(read(tmp_path)[0]) == {"student/w", "teacher/w", "layer_1", "layer_2"}


def test_two_zips_of_the_same_name_open_together(tmp_path):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        with zipfile.ZipFile(tmp_path / folder / "dumps.zip", "w") as archive:
            archive.writestr("x.csv", f"{ord(folder)}.5")
    run = ns.scan([tmp_path / "a/dumps.zip", tmp_path / "b/dumps.zip"], ["fp16"])
    assert sorted(run.table["max"]) == [97.5, 98.5]
