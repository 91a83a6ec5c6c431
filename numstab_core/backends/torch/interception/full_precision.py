"""Keeps a computation at full precision, even where its code asks for less or holds narrower constants."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from numstab_core.backends.torch.private import tree_map

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}  # by the method that makes them
_DRAWS = ("rand", "randn", "rand_like", "randn_like", "normal", "uniform", "exponential")
_MARK = "_made_by_the_reference"


class HeldWide(TorchFunctionMode):
    """While it is active, no op runs in a type that is narrower than `dtype`.

    `was_needed` then says whether any had to be widened.
    """

    def __init__(self, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.was_needed = False
        self._dtype = dtype
        self._narrower = [narrow for narrow in _CASTS.values() if narrow.itemsize < dtype.itemsize]

    def _is_narrow(self, value: Any) -> bool:
        """Whether an argument is, or is a list that holds, a narrower tensor or dtype."""
        if isinstance(value, tuple | list):
            return any(map(self._is_narrow, value))
        dtype = value.dtype if isinstance(value, Tensor) else value
        return isinstance(dtype, torch.dtype) and dtype in self._narrower

    def _widen(self, value: Any) -> Any:
        if not self._is_narrow(value):
            return value
        self.was_needed = True
        return value.to(self._dtype) if isinstance(value, Tensor) else self._dtype

    def _widen_all(self, values: Any) -> Any:
        return tree_map(self._widen, values) if self._is_narrow(values) else values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if _CASTS.get(name) in self._narrower:
            self.was_needed = True
            return args[0].to(self._dtype)
        if name in ("__get__", "__set__", "view"):
            return func(*args, **(kwargs or {}))
        # What an op writes to must stay the same tensor.
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[:1] if is_in_place else ()
        operands = self._widen_all(tuple(args[len(written) :]))
        options = {key: self._widen_all(value) for key, value in (kwargs or {}).items()}
        autocasting = next((device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)), None)
        with torch.autocast(autocasting, enabled=False) if autocasting else nullcontext():
            result = func(*written, *operands, **options)
        if written:
            return result
        result = self._widen_all(result)
        if type(result) is Tensor and not any(result is operand for operand in operands):
            setattr(result, _MARK, True)
        return result


def was_made_at_full_precision(tensor: Tensor) -> bool:
    """Whether an op under HeldWide made this very tensor. A candidate meets one only through a cache."""
    return hasattr(tensor, _MARK)


class DrawsInFloat32(TorchFunctionMode):
    """Gives a float64 run the random numbers of a float32 run. From one seed, torch would draw others."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name.rstrip("_") not in _DRAWS or "out" in kwargs or not any(map(_is_float64, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        drawn = func(*map(_narrowed, args), **{key: _narrowed(value) for key, value in kwargs.items()})
        return args[0].copy_(drawn) if name.endswith("_") else drawn.double()


def _is_float64(value: Any) -> bool:
    return getattr(value, "dtype", value) is torch.float64


def _narrowed(value: Any) -> Any:
    """A float64 tensor, or that type itself, in float32. Any other value stays as it is."""
    if not _is_float64(value):
        return value
    return value.float() if isinstance(value, Tensor) else torch.float32
