"""From pictures to pixel values."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from numstab_core.backends.torch.devices import free_bytes
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.files.readers.dispatch import SUFFIXES
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.inputs.data_files import SUFFIXES as DATA_SUFFIXES
from numstab_core.models.inputs.data_files import DataExamples
from numstab_core.models.inputs.drawings import drawings
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import DataPath, InputOptions, PreparedInputs, blank_note

_MOST_VALUES = 1 << 26
_NEARLY_ALL = 0.999  # of the pixels. The rest may be a sensor's hot pixels, or dust.
_FEWEST_GREYS = 16  # from black to white, below which a picture shows next to nothing
_NEARLY_WHITE = 224  # of 255
_SENSOR_BITS = (8, 10, 12, 14, 16)  # that cameras and scanners put into 16-bit files


def picture_inputs(processors: Processors, prompt: InputOptions, data: DataExamples | None) -> PreparedInputs:
    if prompt.texts or prompt.target:
        raise NumstabError(f"{processors.label} takes an image, not text.")
    if prompt.image and str(prompt.image).lower().endswith(SUFFIXES):
        return PreparedInputs([{"pixel_values": _stored_pixels(Path(prompt.image))}], [Path(prompt.image).name])
    files = [Path(prompt.image)] if prompt.image else [each.file for each in data.examples if each.file] if data else []
    pictures: Iterator[tuple[str, Image.Image]] = ((file.name, _picture(file)) for file in files)
    batches, labels, blank = [], [], []
    for label, picture in pictures if files else islice(drawings(), prompt.most_built_in):
        prepared = processors.image_processor(picture, return_tensors="pt")
        # The processor may crop away all that a picture shows.
        if files and (_is_one_colour(picture) or _is_flat(prepared["pixel_values"])):
            blank.append(label)
            continue
        batches.append({name: value for name, value in prepared.items() if isinstance(value, torch.Tensor)})
        labels.append(label)
        if len(batches) == 1:
            _check_room(len(files), batches[0]["pixel_values"].nbytes)
    if prompt.input_size:
        batches.append(_drawing_of_size(processors, prompt.input_size))
        labels.append(f"a street, {prompt.input_size:,} pixels on a side")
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


def _is_one_colour(picture: Image.Image) -> bool:
    colours = picture.getcolors(maxcolors=256)
    return colours is not None and max(count for count, _ in colours) >= _NEARLY_ALL * picture.width * picture.height


def _is_flat(pixel_values: torch.Tensor) -> bool:
    return bool((pixel_values == pixel_values[..., :1, :1]).all())


def lone_tensor_file(data: DataPath | Sequence[DataPath] | None) -> DataPath | None:
    """A file such as pixels.pt, which holds a tensor but is of no kind that data comes in."""
    place = data[0] if isinstance(data, list) and len(data) == 1 else data
    if not isinstance(place, str | Path) or (suffix := Path(place).suffix.lower()) not in SUFFIXES:
        return None
    return None if any(suffix in known for known in DATA_SUFFIXES.values()) else place


def _check_room(count: int, each: int) -> None:
    room = free_bytes(torch.device("cpu")) // 2
    if count * each > room:
        raise NumstabError(
            f"{count:,} pictures take {size_text(count * each)} once they are prepared. {room // each:,} would fit."
        )


def _picture(path: Path) -> Image.Image:
    """Read a picture as a viewer shows it: upright, opaque, and in 8-bit RGB."""
    try:
        with Image.open(path) as picture:
            picture.verify()  # a PNG's checksums, which decoding does not check
        with Image.open(path) as picture:
            has_16_bit_samples = any(";16" in str(tile.args) for tile in picture.tile)
            upright = ImageOps.exif_transpose(picture)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or of an unknown kind"
        raise NumstabError(f"{path.name} cannot be read as a picture: {cause}.") from error
    if upright.mode in ("F", "I"):
        raise NumstabError(f"{path.name} has 32-bit pixels, whose white is unknown. Save it in 8 or 16 bits.")
    if upright.mode.startswith("I;16"):
        return _in_8_bits(np.asarray(upright)).convert("RGB")
    # Of 16-bit colour, Pillow keeps only the upper 8 bits, which for 12-bit data are all below 16.
    if has_16_bit_samples and np.asarray(upright.convert("RGB")).max() < 16:
        raise NumstabError(
            f"{path.name} has colours of 12 bits or fewer in 16-bit samples, and would be read as black. "
            "Save it in 8 bits."
        )
    return _opaque(upright)


def _in_8_bits(grey: NDArray[Any]) -> Image.Image:
    """Narrow 16-bit grey, with white at the largest value of the narrowest usual sensor that could have made it.

    Values that would then all look alike, as a thermal camera's do, are stretched from black to white.
    """
    darkest, brightest = np.quantile(grey, [1 - _NEARLY_ALL, _NEARLY_ALL], method="nearest").tolist()
    step = 2 ** (next(bits for bits in _SENSOR_BITS if brightest < 2**bits) - 8)
    if 0 < brightest - darkest < _FEWEST_GREYS * step:
        levels = (grey.astype(np.float32) - darkest) * 255 / (brightest - darkest)
    else:
        levels = grey // step
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def _opaque(picture: Image.Image) -> Image.Image:
    """Put a picture with transparent parts on white paper, or on black if its ink is white."""
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    ink = picture.convert("RGBA")
    brightness, opacity = np.moveaxis(np.asarray(ink.convert("LA"), np.float32), -1, 0)
    is_white_ink = (brightness * opacity).sum() >= _NEARLY_WHITE * opacity.sum()
    paper = Image.new("RGBA", ink.size, "black" if is_white_ink else "white")
    return Image.alpha_composite(paper, ink).convert("RGB")


def _stored_pixels(file: Path) -> torch.Tensor:
    tensor = next(iter(open_source(file, ReadOptions()).checkpoints[0].tensors.values()))
    if len(tensor.shape) not in (3, 4) or tensor.size > _MOST_VALUES:
        raise NumstabError(f"{file.name} has shape {list(tensor.shape)}, not ([batch,] channels, height, width).")
    return torch.tensor(tensor.read(0, tensor.size).astype(np.float32)).reshape(-1, *tensor.shape[-3:])
