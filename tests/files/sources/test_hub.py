"""What is fetched for a hub id is chosen from the listing, here that of a folder standing in for the Hub."""

import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
from huggingface_hub.hf_api import RepoFile
from safetensors.torch import save_file

import numstab_core as ns
from numstab_core.files.sources.hub import Address, parse
from tests.files.reading import sample


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("gpt2", Address("gpt2")),
        ("org/name@v1.0", Address("org/name", "v1.0")),
        ("org/name@refs/pr/3", Address("org/name", "refs/pr/3")),
        ("https://huggingface.co/org/name/?library=x", Address("org/name")),
        ("hf.co/gpt2/tree/main", Address("gpt2", "main")),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F3/unet", Address("org/name", "refs/pr/3", "unet")),
        ("https://huggingface.co/org/name/resolve/main/a%20b.pt?download=true", Address("org/name", "main", "a b.pt")),
        ("runs/last.ckpt", None),
        ("https://example.com/org/name", None),
    ],
)
def test_addresses(text, address):
    assert parse(text) == address


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A pipeline with a LoRA at its root, whose unet overflows fp16. Returns what has been fetched."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    for name, scale in {
        "lora.safetensors": 1,
        "text_encoder/model.safetensors": 1,
        "text_encoder/model.fp16.safetensors": 1,
        "unet/diffusion_pytorch_model.safetensors": 1e6,
        "unet/diffusion_pytorch_model.bin": 1e6,
    }.items():
        (remote / name).parent.mkdir(parents=True, exist_ok=True)
        save_file({"fc.weight": scale * sample(8, 8)}, remote / name)
    for name in "model_index.json", "unet/config.json", "sample.png":
        (remote / name).write_text("{}")

    def files(folder):
        return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}

    def listing(*_, **__):
        return [RepoFile(path=n, size=p.stat().st_size, oid="") for n, p in files(remote).items()]

    def download(_repo, allow_patterns, **_):
        for name, path in files(remote).items():
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (cache / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, cache / name)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "list_repo_tree", listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return lambda: {name for name in files(cache) if not name.endswith(".json")}


def test_one_variant_is_fetched_from_every_folder(hub):
    assert ns.scan("org/pipeline", "fp16").verdict == "unsafe"
    assert hub() == {"lora.safetensors", "text_encoder/model.safetensors", "unet/diffusion_pytorch_model.safetensors"}
    assert ns.scan("org/pipeline", "bf16").verdict == "safe"


@pytest.mark.parametrize(
    ("place", "file"),
    [
        ("tree/main/text_encoder", "model.safetensors"),
        ("blob/main/text_encoder/model.fp16.safetensors", "model.fp16.safetensors"),
    ],
)
def test_an_address_opens_only_what_it_points_at(hub, place, file):
    assert ns.scan(f"https://huggingface.co/org/pipeline/{place}", "fp16").verdict == "safe"
    assert hub() == {f"text_encoder/{file}"}


def test_a_file_that_was_not_fetched_holds_the_verdict_back(hub, tmp_path):
    (tmp_path / "remote/vae.weights").write_bytes(bytes(4096))
    run = ns.scan("org/pipeline", "bf16")
    assert (run.verdict, [entry.name for entry in run.skipped if entry.unread]) == ("risky", ["vae.weights"])
    assert "vae.weights" not in hub()
