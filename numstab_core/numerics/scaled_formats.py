"""Formats in which blocks of narrow elements share a scale, as data. See docs/measures.md."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.arrays import as_matrix
from numstab_core.numerics.formats import FORMATS, FP32, FP64, Format, parse_format

# A symmetric integer is a float whose values are all subnormal, or in its lowest binade.
_INTEGERS = {f"int{n}": Format(f"int{n}", n, n - 1, n - 2, 2.0 ** (n - 1) - 1, None) for n in range(2, 9)}
E2M1 = Format("e2m1", 4, 2, 0, 6.0, None)
_BLOCK_SIZES = [2**power for power in range(3, 13)]
_SCALE_BYTES = {"peak": 4, "mx": 1, "mx_up": 1, "nv": 1}


@dataclass(frozen=True)
class Scaled:
    """Its elements saturate. Under the `peak` rule, an fp32 scale maps each block's peak to the largest element."""

    name: str
    element: Format
    span: int | Literal["channel", "tensor"]  # what shares a scale: that many elements along the last axis, or more
    rule: Literal["peak", "mx", "mx_up", "nv"] = "peak"

    has_infinity = False

    @property
    def precision(self) -> int:
        return self.element.precision

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def largest(self) -> float:
        return self.element.largest * (2.0**127 if self.rule in ("mx", "mx_up") else FP32.largest)

    def blocks(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The length of a row, and of the blocks that it is cut into. Its last may be shorter."""
        if isinstance(self.span, int):
            width = shape[-1] if shape else 1
            return width, min(self.span, width)
        width = as_matrix(shape)[1] if self.span == "channel" else math.prod(shape)
        return width, width

    def scale_count(self, shape: tuple[int, ...]) -> int:
        width, block = self.blocks(shape)
        return math.prod(shape) // width * -(-width // block)

    def needs_peak(self, shape: tuple[int, ...]) -> bool:
        """Whether the whole tensor's peak must be known before any of it can be rounded."""
        return self.rule == "nv" or self.scale_count(shape) == 1


Target = Format | Scaled  # what a stored tensor can be converted to

_NAMED = {
    format.name: format
    for format in (
        Scaled("mxfp8", FORMATS["fp8_e4m3"], 32, "mx"),
        Scaled("mxfp8_e5m2", FORMATS["fp8_e5m2"], 32, "mx"),
        Scaled("mxfp6_e2m3", Format("e2m3", 6, 4, 0, 7.5, None), 32, "mx"),
        Scaled("mxfp6_e3m2", Format("e3m2", 6, 3, -2, 28.0, None), 32, "mx"),
        Scaled("mxfp4", E2M1, 32, "mx"),
        Scaled("nvfp4", E2M1, 16, "nv"),
    )
}
_SPELLINGS = {"mxfp8_e4m3": "mxfp8", "mxfp4_e2m1": "mxfp4"}
# What forms offer.
OFFERED = (
    *FORMATS,
    *"""fp8_e4m3:tensor fp8_e4m3:channel fp8_e4m3:block128 fp8_e5m2:tensor int8:channel int8:group64 int4:channel
    int4:group64 int4:group128 mxfp8 mxfp8:up mxfp6_e2m3 mxfp6_e3m2 mxfp4 mxfp4:up nvfp4""".split(),
)


def parse_target(name: str) -> Target:
    """A plain format in any usual spelling, or a scaled one such as `fp8_e4m3:block128` or `mxfp4:up`."""
    base, colon, option = (part.strip() for part in str(name).lower().replace("-", "_").partition(":"))
    if named := _NAMED.get(_SPELLINGS.get(base, base)):
        if not colon:
            return named
        if option == "up" and named.rule == "mx":
            return replace(named, name=f"{named.name}:up", rule="mx_up")
    with suppress(NumstabError):
        element, sized = _INTEGERS.get(base) or parse_format(base), re.fullmatch(r"(?:block|group)(\d{1,9})", option)
        if not colon and base not in _INTEGERS:
            return element
        if element.bits <= 8 and option in ("tensor", "channel"):
            return Scaled(f"{element.name}:{option}", element, "tensor" if option == "tensor" else "channel")
        if element.bits <= 8 and sized and int(sized[1]) in _BLOCK_SIZES:
            return Scaled(
                f"{element.name}:{'group' if base in _INTEGERS else 'block'}{int(sized[1])}", element, int(sized[1])
            )
    raise NumstabError(
        f"{name!r} is not a known format. Choose from {', '.join([*FORMATS, *_NAMED])}; or fp8 or int2 to int8 with "
        ":tensor, :channel or :blockN, where N is a power of two from 8 to 4096; or an MX format with :up."
    )


def table_format(name: str) -> Target:
    """The format behind a name in a table's `format` column, which after a comparison may be fp64."""
    return FP64 if name == FP64.name else parse_target(name)


def parse_scaled(name: str) -> Scaled:
    found = parse_target(name)
    assert isinstance(found, Scaled)
    return found


def parse_targets(names: str | Iterable[str]) -> tuple[Target, ...]:
    """The distinct formats in a list, or in a string with commas or spaces between them."""
    words = names.replace(",", " ").split() if isinstance(names, str) else names or ()
    targets = tuple(dict.fromkeys(map(parse_target, words)))
    if not targets:
        raise NumstabError(f"No format was chosen. Choose from {', '.join(OFFERED)}.")
    return targets


def parse_formats(names: str | Iterable[str]) -> tuple[Format, ...]:
    """The same, where only plain casts make sense."""
    return tuple(parse_format(target.name) for target in parse_targets(names))


def bytes_in(format: Target, shape: tuple[int, ...]) -> int:
    """With the scales."""
    elements = -(-math.prod(shape) * format.bits // 8)
    if isinstance(format, Format):
        return elements
    return elements + format.scale_count(shape) * _SCALE_BYTES[format.rule] + 4 * (format.rule == "nv")


def is_integer(element: Format) -> bool:
    """Such an element has one more code below zero than above it."""
    return element.name in _INTEGERS
