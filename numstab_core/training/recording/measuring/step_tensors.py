"""The tensors of one recorded step, as they are measured, and the rows that they give."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from numstab_core.numerics.arrays import DTYPES, torch_type_name
from numstab_core.numerics.formats import FP16, Format, format_of
from numstab_core.numerics.masks import infinities_are_mask
from numstab_core.numerics.measures import cast_measures, value_measures
from numstab_core.numerics.summary import Summary
from numstab_core.results.vocabulary import Role
from numstab_core.training.recording.measuring.on_device import PartialSummary, collect, measure
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_SECTIONS = {Role.GRADIENT: 1, Role.OPTIMIZER: 2}  # of the positions: these follow the weights and the activations


@dataclass
class _Summarised:
    """One tensor of a step. An output has parts from each time that its module ran."""

    watched: WatchedTensor
    role: Role
    shape: tuple[int, ...]
    format: Format
    parts: list[PartialSummary]

    @property
    def summary(self) -> Summary:
        return collect(self.parts)


class StepTensors:
    """Summarises each tensor that it is given, and then makes a row for each tensor and format."""

    def __init__(self, layers: WatchedLayers, formats: tuple[Format, ...]) -> None:
        self._layers = layers
        self._formats = formats
        self._measured: dict[str, _Summarised] = {}

    def add(self, watched: WatchedTensor, role: Role, tensor: Tensor, scale: float = 1.0, suffix: str = "") -> None:
        """Measure `tensor / scale`, and add it to what this step has under that name."""
        type_name = torch_type_name(tensor)
        format = format_of(DTYPES[type_name]) if type_name in DTYPES else None
        parts = measure(tensor, self._formats, scale) if format else []
        if format and parts:
            name = watched.name + (".grad" if role is Role.GRADIENT else suffix)
            empty = _Summarised(watched, role, shape=tuple(tensor.shape), format=format, parts=[])
            self._measured.setdefault(name, empty).parts.extend(parts)

    def add_weight_gradients(self, scale: float) -> None:
        for watched, parameter in self._layers.parameters:
            if watched.included and parameter.grad is not None:
                self._measured.pop(f"{watched.name}.grad", None)  # it has accumulated since
                self.add(watched, Role.GRADIENT, parameter.grad, scale)

    def _gradients(self) -> list[_Summarised]:
        return [tensor for tensor in self._measured.values() if tensor.role is Role.GRADIENT]

    def largest_gradient(self) -> float:
        return max((tensor.summary.values.peak for tensor in self._gradients()), default=0.0)

    def has_subnormal_gradient(self, scale: float) -> bool:
        """Whether all of some fp16 gradient lies below that format's normal range, at this loss scale."""
        narrow = (tensor for tensor in self._gradients() if tensor.format == FP16)
        return any(tensor.summary.values.peak * scale < FP16.smallest_normal for tensor in narrow)

    def empty_copy(self) -> "StepTensors":
        return StepTensors(self._layers, self._formats)

    def replace_from(self, other: "StepTensors") -> None:
        """Take the other's measurements of the tensors that both have."""
        self._measured |= {name: tensor for name, tensor in other._measured.items() if name in self._measured}

    def rows(self, lost: Mapping[tuple[str, str], dict[str, float]], with_gradients: bool) -> Iterator[dict[str, Any]]:
        """Yield the rows. `lost` has further columns, for some tensors and formats."""
        for name, tensor in self._measured.items():
            if tensor.role is Role.GRADIENT and not with_gradients:
                continue
            summary = tensor.summary
            in_every_format = value_measures(summary.values) | self._labels(name, tensor)
            in_every_format["is_mask"] = infinities_are_mask(summary.values, name, tensor.role, running=True)
            for format, damage in zip(self._formats, summary.damage, strict=True):
                errors = cast_measures(summary.values, damage, tensor.format, format)
                yield in_every_format | errors | lost.get((name, format.name), {}) | {"format": format.name}

    def _labels(self, name: str, tensor: _Summarised) -> dict[str, Any]:
        """Return the columns that say which tensor a row is about."""
        watched = tensor.watched
        return {
            "position": _SECTIONS.get(tensor.role, 0) * self._layers.count + watched.position,
            "name": name,
            "module": watched.module,
            "op": "cast",
            "layer_class": watched.layer_class,
            "op_type": watched.op_type,
            "role": tensor.role,
            "shape": tensor.shape,
            "dtype": tensor.format.name,
            "reference": tensor.format.name,
        }
