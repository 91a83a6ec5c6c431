"""Formats in which blocks of narrow elements share a scale, as data. See docs/measures.md."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.formats import FORMATS, FP64, Format, parse_format
from numstab_core.numerics.scaled.scale_rules import (
    HalfScale,
    PeakScale,
    PowerOfTwoScale,
    ScaleRule,
    TwoLevelScale,
    is_integer,
)

# A symmetric integer is a float whose values are all subnormal, or in its lowest binade.
_INTEGERS = {f"int{n}": Format(f"int{n}", n, n - 1, n - 2, 2.0 ** (n - 1) - 1, None) for n in range(2, 9)}
E2M1 = Format("e2m1", 4, 2, 0, 6.0, None)
_PEAK_SCALE, _MX_SCALE = PeakScale(), PowerOfTwoScale()
_BLOCK_SIZES = [2**power for power in range(3, 13)]


@dataclass(frozen=True)
class ScaledFormat:
    """A format in which each block of narrow elements is multiplied by a scale. Its elements saturate."""

    name: str
    element: Format
    span: int | Literal["channel", "tensor"]  # what shares a scale: that many elements along the last axis, or more
    rule: ScaleRule = _PEAK_SCALE
    height: int = 1  # how many rows a block covers
    asymmetric: bool = False  # integers with a zero point, which span a block from its lowest value to its highest

    has_infinity = False

    @property
    def precision(self) -> int:
        return self.element.precision

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def largest(self) -> float:
        return self.element.largest * self.rule.largest_scale

    def blocks(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The length of a row, and of the blocks that it is cut into. Its last may be shorter."""
        if isinstance(self.span, int):
            width = shape[-1] if shape else 1
            return width, min(self.span, width)
        width = matrix_shape(shape)[1] if self.span == "channel" else math.prod(shape)
        return width, width

    def scale_count(self, shape: tuple[int, ...]) -> int:
        """How many block scales a tensor of this shape has."""
        width, block = self.blocks(shape)
        rows = self.rows_of_a_matrix(shape)
        return math.prod(shape) // (rows * width) * -(-rows // self.height) * -(-width // block)

    def rows_of_a_matrix(self, shape: tuple[int, ...]) -> int:
        """How many rows there are to cut into blocks.

        A block never reaches from one matrix of a stack into the next.
        """
        return shape[-2] if self.height > 1 and len(shape) > 1 else max(math.prod(shape) // self.blocks(shape)[0], 1)

    @property
    def needs_rows(self) -> bool:
        """Whether it is only ever rounded in whole rows."""
        return self.asymmetric or self.height > 1

    def needs_peak(self, shape: tuple[int, ...]) -> bool:
        """Whether the whole tensor's peak must be known before any of it can be rounded."""
        return self.rule.has_tensor_scale or self.scale_count(shape) == 1


@dataclass(frozen=True, kw_only=True)
class GgmlFormat(ScaledFormat):
    """One of llama.cpp's formats. Each block of `span` values is a scale times a level, plus perhaps an offset.

    In a superblock of 256, the blocks' scales and offsets are themselves small integers times a number in fp16.
    """

    rule: ScaleRule = field(default_factory=HalfScale)
    levels: tuple[int, ...]  # in rising order
    superblock: int = 32  # values that are stored together. It must divide a row.
    superblock_bytes: int
    multiples: tuple[int, int] = (1, 1)  # the lowest and highest of those small integers
    fallback: str = ""  # what llama.cpp takes instead where 256 does not divide a row

    @property
    def largest(self) -> float:
        return max(map(abs, self.levels)) * max(map(abs, self.multiples)) * self.rule.largest_scale

    @property
    def needs_rows(self) -> bool:
        return True

    def needs_peak(self, shape: tuple[int, ...]) -> bool:
        return False

    def for_row(self, columns: int) -> "GgmlFormat":
        """The format that a row of this length gets in its place."""
        return GGML_FORMATS[self.fallback] if self.fallback and columns % self.superblock else self


def _ggml(name: str, bits: int, span: int, **layout: Any) -> GgmlFormat:
    """A format with evenly spaced levels, unless they are given. With an offset they start at 0."""
    lowest = 0 if layout.get("asymmetric") else -(2 ** (bits - 1))
    layout.setdefault("levels", tuple(range(lowest, lowest + 2**bits)))
    return GgmlFormat(name, _INTEGERS[f"int{bits}"], span, **layout)


IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
GGML_FORMATS = {
    format.name: format
    for format in (
        _ggml("Q3_K", 3, 16, superblock=256, superblock_bytes=110, multiples=(-32, 31), fallback="Q4_0"),
        _ggml("IQ4_XS", 4, 32, superblock=256, superblock_bytes=136, multiples=(-32, 31), fallback="IQ4_NL",
              levels=IQ4_LEVELS),
        _ggml("IQ4_NL", 4, 32, superblock_bytes=18, levels=IQ4_LEVELS),
        _ggml("Q4_0", 4, 32, superblock_bytes=18),
        _ggml("Q4_K", 4, 32, superblock=256, superblock_bytes=144, multiples=(0, 63), fallback="Q5_0", asymmetric=True),
        _ggml("Q4_1", 4, 32, superblock_bytes=20, asymmetric=True),
        _ggml("Q5_0", 5, 32, superblock_bytes=22),
        _ggml("Q5_K", 5, 32, superblock=256, superblock_bytes=176, multiples=(0, 63), fallback="Q5_1", asymmetric=True),
        _ggml("Q5_1", 5, 32, superblock_bytes=24, asymmetric=True),
        _ggml("Q6_K", 6, 16, superblock=256, superblock_bytes=210, multiples=(-128, 127), fallback="Q8_0"),
        _ggml("Q8_0", 8, 32, superblock_bytes=34, levels=tuple(range(-127, 128))),  # its kernels negate the levels
    )
}  # fmt: skip

Target = Format | ScaledFormat  # what a stored tensor can be converted to

_NAMED = {
    format.name.lower(): format
    for format in (
        ScaledFormat("mxfp8", FORMATS["fp8_e4m3"], 32, _MX_SCALE),
        ScaledFormat("mxfp8_e5m2", FORMATS["fp8_e5m2"], 32, _MX_SCALE),
        ScaledFormat("mxfp6_e2m3", Format("e2m3", 6, 4, 0, 7.5, None), 32, _MX_SCALE),
        ScaledFormat("mxfp6_e3m2", Format("e3m2", 6, 3, -2, 28.0, None), 32, _MX_SCALE),
        ScaledFormat("mxfp4", E2M1, 32, _MX_SCALE),
        ScaledFormat("nvfp4", E2M1, 16, TwoLevelScale()),
        *GGML_FORMATS.values(),
    )
}
_SPELLINGS = {"mxfp8_e4m3": "mxfp8", "mxfp4_e2m1": "mxfp4"}
# What forms offer.
OFFERED_FORMATS = (
    *FORMATS,
    *"""fp8_e4m3:tensor fp8_e4m3:channel fp8_e4m3:block128 fp8_e5m2:tensor int8:channel int8:group64 int4:channel
    int4:group64 int4:group128 mxfp8 mxfp8:up mxfp6_e2m3 mxfp6_e3m2 mxfp4 mxfp4:up nvfp4 int4:group32
    int4:group32:asym int4:group64:asym int4:group128:asym fp8_e4m3:block128x128""".split(),
    *GGML_FORMATS,
)


def parse_target(name: str) -> Target:
    """A plain format in any usual spelling, or a scaled one such as `fp8_e4m3:block128` or `int4:group64:asym`."""
    base, *options = (part.strip() for part in str(name).lower().replace("-", "_").split(":"))
    named = _NAMED.get(_SPELLINGS.get(base, base))
    target = _with_rounding(named, options) if named else _from_element(base, options)
    if target:
        return target
    if base in _INTEGERS and not options:
        raise NumstabError(f"{name!r} is not a known format without a scale. Try {base}:channel or {base}:group64.")
    if re.fullmatch(r"q[3-5]_k_[sml]", base):
        raise NumstabError(
            f"{base.upper()} names a mix of formats, most of it {base[:4].upper()}. Give that format, or give the "
            f"name as a budget: `numstab quantize MODEL out.gguf --size {base.upper()}`."
        )
    known = [*FORMATS, *(format.name for format in _NAMED.values())]
    raise NumstabError(
        f"{name!r} is not a known format. Choose from {', '.join(known)}; or fp8 or int2 to int8 with "
        ":tensor, :channel, :groupN, :blockN or :blockNxN, where N is a power of two from 8 to 4096; or an MX format "
        "with :up or :near. Integers by channel or group may end in :asym."
    )


def _with_rounding(named: ScaledFormat, options: list[str]) -> ScaledFormat | None:
    """An MX format or NVFP4, with any option for how its scales are rounded. None if the options do not fit it."""
    if not options:
        return named
    if options in (["up"], ["near"]) and named.rule == _MX_SCALE:
        rule = PowerOfTwoScale("up" if options == ["up"] else "near")
        return replace(named, name=f"{named.name}:{options[0]}", rule=rule)
    return None


def _from_element(base: str, options: list[str]) -> Target | None:
    """A plain format, or an element with a span and perhaps `asym`. None if there is no such format."""
    try:
        element = _INTEGERS.get(base) or parse_format(base)
    except NumstabError:
        return None
    if not options:
        return None if base in _INTEGERS else element
    span, *rest = options
    scaled = _with_span(element, span) if element.bits <= 8 else None
    if not scaled or not rest:
        return scaled
    if rest == ["asym"] and base in _INTEGERS and scaled.span != "tensor" and scaled.height == 1:
        return replace(scaled, name=f"{scaled.name}:asym", asymmetric=True)
    return None


def _with_span(element: Format, option: str) -> ScaledFormat | None:
    if option in ("tensor", "channel"):
        return ScaledFormat(f"{element.name}:{option}", element, "tensor" if option == "tensor" else "channel")
    sized = re.fullmatch(r"(?:block|group)(?:(\d{1,9})x)?(\d{1,9})", option)
    if not sized or any(int(side) not in _BLOCK_SIZES for side in sized.groups() if side):
        return None
    height, width = int(sized[1] or 1), int(sized[2])
    span = f"group{width}" if is_integer(element) else f"block{width}"
    if height > 1:
        span = f"block{height}x{width}"
    return ScaledFormat(f"{element.name}:{span}", element, width, height=height)


def fitted_to_row(format: Target, columns: int) -> Target:
    """The format with the nearest size of group that divides a row, or else by channel.

    Kernels take no other groups.
    """
    if isinstance(format, GgmlFormat):
        return format.for_row(columns)
    if (
        isinstance(format, Format)
        or not format.rule.has_free_scales
        or format.height > 1
        or not isinstance(format.span, int)
    ):
        return format
    wanted = format.span
    sizes = [size for size in _BLOCK_SIZES if columns % size == 0]
    nearest = min(sizes, key=lambda size: abs(math.log2(size / wanted)), default=None)
    span = f"group{nearest}" if nearest else "channel"
    suffix = ":asym" if format.asymmetric else ""
    return parse_target(f"{format.element.name}:{span}{suffix}")


def table_format(name: str) -> Target:
    """The format behind a name in a table's `format` column, which after a comparison may be fp64."""
    return FP64 if name == FP64.name else parse_target(name)


def parse_scaled(name: str) -> ScaledFormat:
    """Parse a name that the caller knows to be that of a scaled format."""
    target = parse_target(name)
    assert isinstance(target, ScaledFormat)
    return target


def parse_targets(names: str | Iterable[str]) -> tuple[Target, ...]:
    """The distinct formats in a list, or in a string with commas or spaces between them."""
    words = names.replace(",", " ").split() if isinstance(names, str) else names or ()
    targets = tuple(dict.fromkeys(map(parse_target, words)))
    if not targets:
        raise NumstabError(f"No format was chosen. Choose from {', '.join(OFFERED_FORMATS)}.")
    return targets


def parse_formats(names: str | Iterable[str]) -> tuple[Format, ...]:
    """Parse several formats as `parse_targets` does, where only plain ones make sense."""
    return tuple(parse_format(target.name) for target in parse_targets(names))


def bytes_in(format: Target, shape: tuple[int, ...], scale_bytes: int = 4) -> int:
    """The bytes of a tensor in this format, with its scales and zero points.

    MX and NVFP4 have scales of their own type.
    """
    if isinstance(format, GgmlFormat):
        width = shape[-1] if shape else 1
        format = format.for_row(width)
        return math.prod(shape[:-1]) * -(-width // format.superblock) * format.superblock_bytes
    elements = -(-math.prod(shape) * format.bits // 8)
    if isinstance(format, Format):
        return elements
    bits_per_block = format.rule.scale_bits(scale_bytes)
    if format.asymmetric:
        bits_per_block += format.bits  # the zero point
    block_scales = -(-format.scale_count(shape) * bits_per_block // 8)
    tensor_scale = 4 if format.rule.has_tensor_scale else 0
    return elements + block_scales + tensor_scale
