"""Fetches a model's weights from the Hugging Face Hub into its usual cache."""

import io
import re
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.readers.dispatch import SUFFIXES

# Repositories often hold the same weights several times over. The first pattern that matches is taken.
_WEIGHTS = (
    "model*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "flax_model*.msgpack",
    "tf_model*.h5",
    "*.keras",
    "model.onnx*",
)
_SMALL_FILES = ["*.json", "*.txt", "*.model"]  # shard indexes, the config and the tokenizer


def looks_like_id(text: str) -> bool:
    is_file_name = text.lower().endswith((*SUFFIXES, ".json", ".numstab", ".zip"))
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text, re.ASCII) is not None and not is_file_name


def download(model_id: str, progress: Progress, weights: bool = True) -> Path:
    """The folder with the model, or only its config and tokenizer. Without a network, a cached copy will do."""
    # Imported here, as it takes longer than most scans.
    from httpx2 import HTTPError
    from huggingface_hub import errors, snapshot_download
    from tqdm import tqdm

    class Relay(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if self.unit == "B" and self.total:
                progress(min(self.n / self.total, 1), f"Downloading {model_id}")

    progress(0, f"Looking up {model_id}")
    try:
        if not weights:
            return Path(
                snapshot_download(model_id, allow_patterns=_SMALL_FILES, ignore_patterns="*/*", tqdm_class=Relay)
            )
        for depth, ignored in (("", ["*/*"]), ("*/", [])):
            for pattern in _WEIGHTS:
                allowed = [depth + pattern, *_SMALL_FILES]
                folder = Path(
                    snapshot_download(model_id, allow_patterns=allowed, ignore_patterns=ignored, tqdm_class=Relay)
                )
                if any(folder.glob(depth + pattern)):
                    return folder
    except errors.GatedRepoError as error:
        raise NumstabError(f"{model_id} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise NumstabError(
            f"{model_id} is neither a file or folder here nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except (OSError, HTTPError) as error:
        raise NumstabError(
            f"{model_id} is not a file or folder here, and it could not be fetched from the Hugging Face Hub: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error
    raise NumstabError(
        f"{model_id} has no weights under the usual names. Download the file that you mean, and open that."
    )
