"""The built-in pictures. They are computed, and between them have a photograph's textures, edges and extremes."""

import textwrap
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from numstab_core.models.inputs.built_in_texts import TEXTS

_SIDE = 384


def drawings() -> Iterator[tuple[str, Image.Image]]:
    """Each built-in picture, with what to call it."""
    clouds = _clouds(seed=0, slope=1.3)
    fractal = Image.effect_mandelbrot((_SIDE, _SIDE), (-2, -1.5, 1, 1.5), 40)
    yield "a street", _street(clouds)
    yield "a fractal", ImageOps.colorize(fractal, "navy", "white", "orange")
    yield "clouds", clouds
    yield "a page of text", _page()
    yield "a street at night", ImageEnhance.Brightness(_street(_clouds(seed=1, slope=1.3))).enhance(0.15)
    yield "gravel", _clouds(seed=2, slope=0.6)
    yield "a chessboard", _chessboard()
    yield "a bright sky", ImageEnhance.Brightness(_clouds(seed=3, slope=2.0)).enhance(1.8)


def colourful_drawings(side: int) -> Iterator[tuple[str, Image.Image]]:
    """The built-in pictures for a model that draws, at any size. Pure colours give a VAE its largest values."""
    usual = dict(drawings())
    pictures = {"a street": usual.pop("a street"), "coloured blobs": _blobs(seed=0, across=4)}
    pictures |= {"a fractal": usual.pop("a fractal"), "confetti": _blobs(seed=1, across=16)} | usual
    return ((name, picture.resize((side, side))) for name, picture in pictures.items())


def _blobs(seed: int, across: int) -> Image.Image:
    """Soft patches of the purest colours."""
    corners = np.random.default_rng(seed).integers(2, size=(across, across, 3), dtype=np.uint8)
    return Image.fromarray(255 * corners).resize((_SIDE, _SIDE))


def _clouds(seed: int, slope: float) -> Image.Image:
    """Noise whose amplitude falls as this power of its frequency. In photographs that is about 1."""
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(_SIDE), np.fft.fftfreq(_SIDE))).clip(1 / _SIDE)
    white = np.random.default_rng(seed).standard_normal((4, _SIDE, _SIDE))
    grey, *colours = np.fft.irfft2(np.fft.rfft2(white) / frequency**slope)
    values = grey[..., None] + 0.4 * np.stack(colours, -1)
    return Image.fromarray((128 + 50 * (values - values.mean()) / values.std()).clip(0, 255).astype(np.uint8))


def _street(sky: Image.Image) -> Image.Image:
    """A road, a house with a clock, and a stop sign, so that a classifier or a detector has something to find."""
    picture = ImageOps.colorize(sky.convert("L"), "steelblue", "white")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 290, _SIDE, _SIDE), "dimgray")
    pen.rectangle((20, 150, 150, 290), "tan")
    pen.polygon([(5, 150), (85, 85), (165, 150)], "brown")
    pen.rectangle((65, 215, 105, 290), "saddlebrown")
    pen.circle((85, 180), 22, "white", "black", 3)
    pen.line([(85, 163), (85, 180), (97, 186)], "black", 3)
    pen.rectangle((283, 150, 291, 300), "silver")
    pen.regular_polygon((287, 130, 58), 8, fill="red", outline="white", width=4)
    pen.text((287, 130), "STOP", "white", anchor="mm", font_size=38, stroke_width=1)
    return picture


def _page() -> Image.Image:
    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    ImageDraw.Draw(picture).multiline_text((12, 12), textwrap.fill(" ".join(TEXTS), 44), "black", font_size=17)
    return picture


def _chessboard() -> Image.Image:
    squares = np.indices((_SIDE, _SIDE)) // (_SIDE // 8)
    return Image.fromarray((squares.sum(0) % 2 * 255).astype(np.uint8)).convert("RGB")
