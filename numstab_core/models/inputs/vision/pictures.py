"""From pictures to pixel values."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from numstab_core.backends.torch.devices import free_bytes
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.files.readers.dispatch import SUFFIXES
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.inputs.data_files import SUFFIXES as DATA_SUFFIXES
from numstab_core.models.inputs.data_files import DataExamples
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import DataPath, InputOptions, PreparedInputs, blank_note
from numstab_core.models.inputs.vision.drawings import drawings
from numstab_core.models.inputs.vision.picture_files import is_one_colour, read_picture

_MOST_VALUES = 1 << 26


def picture_inputs(processors: Processors, options: InputOptions, data: DataExamples | None) -> PreparedInputs:
    if options.texts or options.target:
        raise NumstabError(f"{processors.label} takes an image, not text.")
    if options.image and str(options.image).lower().endswith(SUFFIXES):
        return PreparedInputs([{"pixel_values": _stored_pixels(Path(options.image))}], [Path(options.image).name])
    files = data.files if data else []
    if options.image:
        files = [Path(options.image)]
    pictures: Iterator[tuple[str, Image.Image]] = ((file.name, read_picture(file)) for file in files)
    batches, labels, blank = [], [], []
    for label, picture in pictures if files else islice(drawings(), options.most_built_in):
        prepared = processors.image_processor(picture, return_tensors="pt")
        # The processor may crop away all that a picture shows.
        if files and (is_one_colour(picture) or _is_flat(prepared["pixel_values"])):
            blank.append(label)
            continue
        batches.append({name: value for name, value in prepared.items() if isinstance(value, torch.Tensor)})
        labels.append(label)
        if len(batches) == 1:
            check_room(len(files), batches[0]["pixel_values"].nbytes)
    if options.input_size:
        batches.append(_drawing_of_size(processors, options.input_size))
        labels.append(f"a street, {options.input_size:,} pixels on a side")
    built_in = "The inputs are built-in drawings, which may hide what photographs would show."
    note = data.note if data else "" if files else built_in
    return PreparedInputs(batches, labels, note + blank_note(blank, len(batches), "all of one colour"))


def _drawing_of_size(processors: Processors, side: int) -> dict[str, torch.Tensor]:
    """The first built-in drawing, which the processor is not allowed to resize."""
    if 3 * side**2 > _MOST_VALUES:
        raise NumstabError(
            f"input_size is {side:,} pixels on a side, and the limit is {math.isqrt(_MOST_VALUES // 3):,}."
        )
    _, picture = next(drawings())
    prepared = processors.image_processor(
        picture.resize((side, side)), do_resize=False, do_center_crop=False, return_tensors="pt"
    )
    if prepared["pixel_values"].shape[-1] < side:
        raise NumstabError(f"{processors.label} takes pictures of one size only, so it has no use for input_size.")
    return {name: value for name, value in prepared.items() if isinstance(value, torch.Tensor)}


def _is_flat(pixel_values: torch.Tensor) -> bool:
    return bool((pixel_values == pixel_values[..., :1, :1]).all())


def lone_tensor_file(data: DataPath | Sequence[DataPath] | None) -> DataPath | None:
    """A file such as pixels.pt, which holds a tensor but is of no kind that data comes in."""
    place = data[0] if isinstance(data, list) and len(data) == 1 else data
    if not isinstance(place, str | Path) or (suffix := Path(place).suffix.lower()) not in SUFFIXES:
        return None
    return None if any(suffix in known for known in DATA_SUFFIXES.values()) else place


def check_room(count: int, each: int) -> None:
    """Raise NumstabError unless there is memory for `count` prepared pictures of `each` bytes."""
    room = free_bytes(torch.device("cpu")) // 2
    if count * each > room:
        raise NumstabError(
            f"{count:,} pictures take {size_text(count * each)} once they are prepared. {room // each:,} would fit."
        )


def _stored_pixels(file: Path) -> torch.Tensor:
    tensor = next(iter(open_source(file, ReadOptions()).checkpoints[0].tensors.values()))
    if len(tensor.shape) not in (3, 4) or tensor.size > _MOST_VALUES:
        raise NumstabError(f"{file.name} has shape {list(tensor.shape)}, not ([batch,] channels, height, width).")
    return torch.tensor(tensor.read(0, tensor.size).astype(np.float32)).reshape(-1, *tensor.shape[-3:])
