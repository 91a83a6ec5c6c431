"""Reads a picture from its file."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from numstab_core.base.errors import NumstabError

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")

_NEARLY_ALL = 0.999  # of the pixels. The rest may be a sensor's hot pixels, or dust.
_FEWEST_GREYS = 16  # from black to white, below which a picture shows next to nothing
_NEARLY_WHITE = 224  # of 255
_SENSOR_BITS = (8, 10, 12, 14, 16)  # that cameras and scanners put into 16-bit files


def read_picture(file: Path | bytes, name: str = "") -> Image.Image:
    """Read a picture as a viewer shows it: upright, opaque, and in 8-bit RGB.

    `file` is its path, or else its content, which errors call `name`.
    """
    name = file.name if isinstance(file, Path) else name
    source = file if isinstance(file, Path) else BytesIO(file)
    Image.init()
    formats = [format for format in Image.ID if format != "EPS"]  # which is a program, that Ghostscript would run
    try:
        with Image.open(source, formats=formats) as picture:
            picture.verify()  # a PNG's checksums, which decoding does not check
        with Image.open(source, formats=formats) as picture:
            has_16_bit_samples = any(";16" in str(tile.args) for tile in picture.tile)
            upright = ImageOps.exif_transpose(picture)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or of an unknown kind"
        raise NumstabError(f"{name} cannot be read as a picture: {cause}.") from error
    if upright.mode in ("F", "I"):
        raise NumstabError(f"{name} has 32-bit pixels, whose white is unknown. Save it in 8 or 16 bits.")
    if upright.mode.startswith("I;16"):
        return _in_8_bits(np.asarray(upright)).convert("RGB")
    # Of 16-bit colour, Pillow keeps only the upper 8 bits, which for 12-bit data are all below 16.
    if has_16_bit_samples and np.asarray(upright.convert("RGB")).max() < 16:
        raise NumstabError(
            f"{name} has colours of 12 bits or fewer in 16-bit samples, and would be read as black. Save it in 8 bits."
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


def is_one_colour(picture: Image.Image) -> bool:
    colours = picture.getcolors(maxcolors=256)
    return colours is not None and max(count for count, _ in colours) >= _NEARLY_ALL * picture.width * picture.height
