"""What is fetched for a hub id is chosen from the listing, here that of a mock of the Hub on loopback."""

import pytest
from safetensors.torch import save_file

import numstab_core as ns
from numstab_core.files.sources.hub import Address, parse
from tests.files.reading import sample
from tests.files.sources.mock_hub import MockHub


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
def mock(tmp_path, monkeypatch):
    with MockHub(tmp_path / "remote") as running:
        running.stand_in(monkeypatch, tmp_path / "cache")
        yield running


@pytest.fixture
def hub(mock, tmp_path):
    """A pipeline with a LoRA at its root, whose unet overflows fp16. Returns what has been fetched."""
    remote = tmp_path / "remote"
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
    return lambda: {name for name in mock.fetched if not name.endswith(".json")}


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


@pytest.mark.parametrize("failure", [429, 503, 401, "silence", "portal"])
def test_a_cached_model_opens_whole_while_the_hub_fails_and_others_say_why_not(hub, mock, failure, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1)
    expected = ns.scan("org/pipeline", ["fp16", "bf16"])
    mock.failure, mock.requests = failure, 0
    for _ in range(2):
        run = ns.scan("org/pipeline", ["fp16", "bf16"])
        assert (run.verdicts, run.skipped) == (expected.verdicts, expected.skipped)
    assert mock.requests == 1  # neither retries, nor a second wait
    with pytest.raises(ns.NumstabError, match=r"could not be fetched|hf auth login"):
        ns.scan("org/other")


def test_a_model_that_is_cached_only_in_part_is_not_judged_by_that_part(hub, mock):
    ns.scan("hf.co/org/pipeline/tree/main/text_encoder")
    mock.failure = 503
    with pytest.raises(ns.NumstabError, match="the cache lacks"):
        ns.scan("org/pipeline", "fp16")
