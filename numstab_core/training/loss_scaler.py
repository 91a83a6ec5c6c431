"""Dynamic loss scaling, for NumPy or torch. It never imports torch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numstab_core.base.errors import NumstabError
from numstab_core.base.settings import check_types
from numstab_core.numerics.arrays import as_array, is_torch_tensor
from numstab_core.numerics.formats import parse_format
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Summary


@dataclass(frozen=True)
class LossScalerSettings:
    """The arguments of a LossScaler, checked."""

    init_scale: float
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    min_scale: float
    max_scale: float

    def __post_init__(self) -> None:
        check_types(self)
        for holds, rule in (
            (self.growth_factor > 1, "growth_factor must be above 1"),
            (0 < self.backoff_factor < 1, "backoff_factor must be between 0 and 1"),
            (self.growth_interval >= 1, "growth_interval must be 1 or more"),
            (0 < self.min_scale <= self.init_scale, "min_scale must be above 0, and at most init_scale"),
            (self.init_scale <= self.max_scale <= 2.0**127, "max_scale must be from init_scale to 2**127"),
        ):
            if not holds:
                raise NumstabError(f"{rule}. The settings are {vars(self)}.")


class LossScaler:
    """A dynamic loss scaler for NumPy or torch.

    It follows torch's GradScaler step for step, but stays between `min_scale` and `max_scale`. In each step, `scale`
    the loss, ask `has_overflow` of its gradients, `unscale` and apply them unless they do, and pass the answer to
    `update`. `state_dict` and `load_state_dict` keep the scale with a checkpoint.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        *,
        min_scale: float = 1.0,
        max_scale: float = 2.0**32,
        format: str = "fp16",
    ) -> None:
        self.settings = LossScalerSettings(
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            min_scale=min_scale,
            max_scale=max_scale,
        )
        self._format = parse_format(format)
        self._scale = float(np.float32(init_scale))
        self._clean_steps = 0  # since the scale last changed

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: Any) -> Any:
        """The loss times the scale, in fp32 at least: the default scale is itself past fp16's largest value."""
        return _map(loss, lambda value: _at_least_fp32(value) * self._scale)

    def unscale(self, gradients: Any) -> Any:
        """New gradients, divided by the scale, in fp32 at least: one, or a list or mapping of them."""
        return _map(gradients, lambda value: _at_least_fp32(value) * (1 / self._scale))

    def has_overflow(self, gradients: Any) -> bool:
        """Whether any of these scaled gradients is NaN or infinite, or would be once cast to the format."""
        for summary in self._summaries(gradients):
            values = summary.values
            if values.nan or values.positive_inf or values.negative_inf or summary.damage[0].overflow:
                return True
        return False

    def has_underflow(self, gradients: Any) -> bool:
        """Whether any of these scaled gradients is not zero, and would be once cast to the format."""
        return any(summary.damage[0].underflow for summary in self._summaries(gradients))

    def update(self, overflow: bool) -> float:
        """Back off after a step that overflowed, or grow after enough that did not. Returns the new scale."""
        settings = self.settings
        self._clean_steps = 0 if overflow else self._clean_steps + 1
        if overflow or self._clean_steps >= settings.growth_interval:
            scale = self._scale * (settings.backoff_factor if overflow else settings.growth_factor)
            self._scale = float(np.float32(min(max(scale, settings.min_scale), settings.max_scale)))
            self._clean_steps = 0
        return self._scale

    def state_dict(self) -> dict[str, float]:
        return {"scale": self._scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        scale = state.get("scale", math.nan)
        clean_steps = state.get("clean_steps", -1)
        if not (self.settings.min_scale <= scale <= self.settings.max_scale and clean_steps >= 0):
            raise NumstabError(f"{dict(state)} is not the state of a LossScaler with these bounds.")
        self._scale = float(scale)
        self._clean_steps = int(clean_steps)

    def _summaries(self, gradients: Any) -> Iterator[Summary]:
        values: list[Any] = []
        _map(gradients, values.append)
        arrays = (as_array(value.to_dense() if is_torch_tensor(value) else value) for value in values)
        return (summarise(array, (self._format,)) for array in arrays if array.size)


def _map(values: Any, change: Any) -> Any:
    """Apply `change` to each tensor in nested mappings and sequences. None stays None."""
    if isinstance(values, Mapping):
        return {key: _map(item, change) for key, item in values.items()}
    if isinstance(values, list | tuple | Iterator):
        return [_map(item, change) for item in values]
    return None if values is None else change(values)


def _at_least_fp32(value: Any) -> Any:
    if is_torch_tensor(value):
        return value.float() if value.element_size() < 4 else value
    return widen(as_array(value))[()]
