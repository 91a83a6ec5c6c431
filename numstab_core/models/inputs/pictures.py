"""From pictures to pixel values."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from numstab_core.backends.torch.devices import free_bytes
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.files.readers.dispatch import SUFFIXES
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.inputs.companions import Companions
from numstab_core.models.inputs.data import SUFFIXES as DATA_SUFFIXES
from numstab_core.models.inputs.data import Data
from numstab_core.models.inputs.drawings import drawings
from numstab_core.models.inputs.prompt import Inputs, Place, Prompt

_MOST_VALUES = 1 << 26


def picture_inputs(companions: Companions, prompt: Prompt, data: Data | None) -> Inputs:
    if prompt.texts or prompt.target:
        raise NumstabError(f"{companions.label} takes an image, not text.")
    if prompt.image and str(prompt.image).lower().endswith(SUFFIXES):
        return Inputs([{"pixel_values": _stored_pixels(Path(prompt.image))}], [Path(prompt.image).name])
    files = [Path(prompt.image)] if prompt.image else [each.file for each in data.examples if each.file] if data else []
    pictures: Iterator[tuple[str, Image.Image]] = ((file.name, _picture(file)) for file in files)
    batches, labels = [], []
    for label, picture in pictures if files else islice(drawings(), prompt.most_built_in):
        prepared = companions.image_processor(picture, return_tensors="pt")
        batches.append({name: value for name, value in prepared.items() if isinstance(value, torch.Tensor)})
        labels.append(label)
        if len(batches) == 1:
            _check_room(len(files), batches[0]["pixel_values"].nbytes)
    built_in = "The inputs are built-in drawings, which may hide what photographs would show."
    return Inputs(batches, labels, data.note if data else "" if files else built_in)


def lone_tensor_file(data: Place | Sequence[Place] | None) -> Place | None:
    """A file such as pixels.pt, which holds a tensor but is of no kind that data comes in."""
    place = data[0] if isinstance(data, list) and len(data) == 1 else data
    if not isinstance(place, str | Path) or (suffix := Path(place).suffix.lower()) not in SUFFIXES:
        return None
    return None if any(suffix in known for known in DATA_SUFFIXES.values()) else place


def _check_room(count: int, each: int) -> None:
    if count * each > (room := free_bytes(torch.device("cpu")) // 2):
        raise NumstabError(
            f"{count:,} pictures take {size_text(count * each)} once they are prepared. {room // each:,} would fit."
        )


def _picture(path: Path) -> Image.Image:
    try:
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture)
            if upright.mode in ("F", "I"):
                raise NumstabError(f"{path.name} has 32-bit pixels, whose white is unknown. Save it in 8 or 16 bits.")
            if upright.mode.startswith("I;16"):  # which `convert` would clip to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or of an unknown kind"
        raise NumstabError(f"{path.name} cannot be read as a picture: {cause}.") from error


def _stored_pixels(file: Path) -> torch.Tensor:
    tensor = next(iter(open_source(file, ReadOptions()).checkpoints[0].tensors.values()))
    if len(tensor.shape) not in (3, 4) or tensor.size > _MOST_VALUES:
        raise NumstabError(f"{file.name} has shape {list(tensor.shape)}, not ([batch,] channels, height, width).")
    return torch.tensor(tensor.read(0, tensor.size).astype(np.float32)).reshape(-1, *tensor.shape[-3:])
