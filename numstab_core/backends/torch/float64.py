"""Keeps a computation in float64, even where its code asks for less or holds narrower constants."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from numstab_core.backends.torch.private import tree_map

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_DRAWS = ("rand", "randn", "rand_like", "randn_like", "normal", "uniform", "exponential")


class InFloat64(TorchFunctionMode):
    """While it is active, every op runs in float64. `was_needed` then says whether any had to be widened."""

    def __init__(self) -> None:
        super().__init__()
        self.was_needed = False

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in _NARROW:
            self.was_needed = True
            return torch.float64
        if isinstance(value, Tensor) and value.dtype in _NARROW:
            self.was_needed = True
            return value.double()
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("float", "half", "bfloat16"):
            self.was_needed = True
            return args[0].double()
        if name in ("__get__", "__set__", "view"):
            return func(*args, **(kwargs or {}))
        # What an op writes to must stay the same tensor.
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[:1] if is_in_place else ()
        operands, options = tree_map(self._widen, (tuple(args[len(written) :]), kwargs or {}))
        result = func(*written, *operands, **options)
        return result if written else tree_map(self._widen, result)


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
