"""One quantised weight as a file holds it, and what a layout makes of it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from numstab_core.files.quantised.lazy_array import LazyArray, Shape, from_flat
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.numerics.scaled.targets import ScaledFormat
from numstab_core.results.skipped import Skipped

WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
POWERS_OF_TWO = ("float8_e8m0fnu", "uint8")  # the types in which MX scales are stored

Scheme = TypeVar("Scheme")


class UnknownLayoutError(Exception):
    """A weight's values cannot be known. The message completes "its layout is not known: ..."."""


@dataclass(frozen=True)
class DecodedWeight:
    """What a layout's `decode` returns: a weight's values, and how they were stored."""

    values: LazyArray  # in fp32, in the shape of the original weight
    stored_as: str
    like: ScaledFormat
    assumption: str = ""


@dataclass(frozen=True)
class StoredWeight:
    """A weight's codes with its scales, zero points and the like. Layouts fetch these through checks of their form."""

    name: str  # of the original weight
    codes: str  # which of the parts holds them
    parts: dict[str, Tensor | Skipped]  # by their names within the module, such as qweight or weight_scale

    @property
    def codes_type(self) -> str:
        return type_name(self.parts[self.codes])

    def allow_only(self, *keys: str) -> None:
        """Raise UnknownLayoutError if there is any other part, since it may change what these mean."""
        extra = [key for key in self.parts if key not in keys]
        if extra:
            raise UnknownLayoutError(f"numstab does not know what {extra[0]} does here")

    def array(
        self, key: str, types: Collection[str], shape: Shape | None = None, *, rank: int | None = None
    ) -> LazyArray:
        """Fetch a part.

        Raises UnknownLayoutError unless it is there, with one of `types` and any shape or rank given.
        """
        part = self.parts.get(key)
        if part is None:
            raise UnknownLayoutError(f"{key} is missing")
        if not isinstance(part, Tensor | VerbatimTensor) or type_name(part) not in types:
            raise UnknownLayoutError(f"{key} is not of type {' or '.join(types)}")
        if 0 in part.shape or shape not in (None, part.shape) or rank not in (None, len(part.shape)):
            wanted = f", not {list(shape)}" if shape is not None else ""
            raise UnknownLayoutError(f"{key} has shape {list(part.shape)}{wanted}")
        return from_flat(part.read, part.shape)


def dtype_of(entry: Tensor | VerbatimTensor) -> np.dtype[Any]:
    return entry.format.dtype if isinstance(entry, Tensor) else entry.dtype


def type_name(entry: Tensor | Skipped) -> str:
    return dtype_of(entry).name if isinstance(entry, Tensor | VerbatimTensor) else ""


def positive(value: Any, key: str, most: int = 2**31) -> int:
    """Check that a value from a config is a whole number from 1 to `most`."""
    if type(value) is not int or not 0 < value <= most:
        raise UnknownLayoutError(f"its config gives {key} as {value!r:.40}")
    return value


def by_the_scheme_that_fits(schemes: Iterable[Scheme], decode: Callable[[Scheme], DecodedWeight]) -> DecodedWeight:
    """Decode a weight by whichever of a config's schemes fits its shapes.

    Configs assign schemes to layers by regular expressions, which are never run.
    """
    fitting, errors = [], []
    for scheme in schemes:
        try:
            fitting.append(decode(scheme))
        except UnknownLayoutError as error:
            errors.append(error)
    if not fitting:
        raise errors[0] if errors else UnknownLayoutError("its config has no scheme for weights")
    if len({(decoded.stored_as, decoded.values.shape) for decoded in fitting}) > 1:
        raise UnknownLayoutError("several schemes of its config fit its shapes")
    return fitting[0]
