"""Turns what happens during a training step into its rows and its note."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.private import scaler_is_on
from numstab_core.backends.torch.tree import is_real
from numstab_core.numerics.arrays import DTYPES, torch_type_name
from numstab_core.numerics.formats import Format, format_of
from numstab_core.numerics.masks import infinities_are_mask
from numstab_core.numerics.measures import cast_measures, value_measures
from numstab_core.results.vocabulary import Role
from numstab_core.training.recording import faults
from numstab_core.training.recording.layers import Layers, Place
from numstab_core.training.recording.on_device import PartialSummary, collect, measure
from numstab_core.training.recording.updates import Updates


@dataclass
class _Summarised:
    """One tensor of a step. An output has parts from each time that its module ran."""

    place: Place
    role: Role
    shape: tuple[int, ...]
    format: Format
    parts: list[PartialSummary]


@dataclass
class StepObservations:
    """What has been seen since the last call of `step`."""

    recorded: bool
    scale: float | None = None
    learning_rate: float | None = None
    norms: faults.Norms | None = None  # at the end of the last backward pass: still scaled, and not yet clipped
    sentinel: faults.Sentinel = field(default_factory=faults.Sentinel)
    measured: dict[str, _Summarised] = field(default_factory=dict)
    updates: list[Updates] = field(default_factory=list)


class Watch:
    """Listens to the hooks, and turns what it heard into a step's rows and note."""

    def __init__(
        self, layers: Layers, formats: tuple[Format, ...], optimizer: Optimizer | None, scaler: Any, with_state: bool
    ) -> None:
        self.layers, self._formats, self._scaler, self._with_state = layers, formats, scaler, with_state
        self._optimizers = [optimizer] if optimizer else []
        self._ids = {id(parameter) for _, parameter in layers.parameters}
        self._wanted = {id(parameter): place.name for place, parameter in layers.parameters if place.wanted}
        self.now = StepObservations(False)

    def _scale(self) -> float:
        if self.now.scale is None and self._scaler is not None and scaler_is_on(self._scaler):
            self.on_scaler(self._scaler)
        return 1.0 if self.now.scale is None else self.now.scale

    def _add(self, place: Place, suffix: str, role: Role, tensor: Tensor, scale: float = 1.0) -> None:
        format = format_of(DTYPES[name]) if (name := torch_type_name(tensor)) in DTYPES else None
        if format and (parts := measure(tensor, self._formats, scale)):
            found = _Summarised(place, role, tuple(tensor.shape), format, [])
            self.now.measured.setdefault(place.name + suffix, found).parts.extend(parts)

    def _add_gradients(self, scale: float) -> None:
        for place, parameter in self.layers.parameters:
            if place.wanted and parameter.grad is not None:
                self.now.measured.pop(f"{place.name}.grad", None)  # it has accumulated since
                self._add(place, ".grad", Role.GRADIENT, parameter.grad, scale)

    def wants_gradient(self, place: Place) -> bool:
        return self.now.recorded and place.wanted

    def on_output(self, place: Place, value: Tensor) -> None:
        self.now.sentinel.note(place, value)
        if self.now.recorded and place.wanted:
            self._add(place, "", Role.ACTIVATION, value)

    def on_output_gradient(self, place: Place, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._add(place, ".grad", Role.GRADIENT, gradient, self._scale())

    def on_scaler(self, scaler: Any) -> None:
        if self.now.scale is None:
            self.now.scale = float(scaler.get_scale())

    def after_backward(self) -> None:
        self.now.norms, scale = faults.gradient_norms(self.layers), self._scale()
        if self.now.recorded:
            self._add_gradients(scale)

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            if not any(id(p) in self._ids for group in optimizer.param_groups for p in group["params"]):
                return
            self._optimizers.append(optimizer)
        self.now.learning_rate = self._learning_rate()  # a scheduler may have moved it by the time of `step`
        if self.now.recorded:
            self.now.updates.append(Updates(optimizer, self._wanted))

    def _learning_rate(self) -> float | None:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return max((float(group["lr"]) for group in groups if group.get("lr") is not None), default=None)

    def note(self, loss: float) -> dict[str, Any]:
        now = self.now
        latest = faults.fetched(faults.gradient_norms(self.layers))  # as the optimizer saw them
        scale = self._scale() or math.nan
        norms = {place: norm / scale for place, norm in faults.fetched(now.norms).items()} if now.norms else latest
        if not (fault := now.sentinel.fault(loss, norms)) and (fault := now.sentinel.fault(loss, latest)):
            norms = latest
        note: dict[str, Any] = {
            "loss": loss,
            "grad_norm": math.sqrt(sum(norm * norm for norm in norms.values())) if norms else None,
            "learning_rate": self._learning_rate() if now.learning_rate is None else now.learning_rate,
            "loss_scale": now.scale,
            "skipped": now.scale is not None and not all(map(math.isfinite, norms.values())),
        }
        if norms:
            note["largest"] = max(norms, key=norms.__getitem__).module
        if now.recorded:
            groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
            note["eps"] = min((group["eps"] for group in groups if isinstance(group.get("eps"), float)), default=None)
        return note | ({"fault": fault} if fault else {})

    def rows(self, skipped: bool) -> Iterator[dict[str, Any]]:
        """The gradients of a step that the scaler skipped overflowed by design, and are left out."""
        if not (self.now.recorded and self.now.norms):  # the end of the backward pass was not seen, or not measured
            self._add_gradients(1.0)
        for place, parameter in self.layers.parameters:
            if place.wanted:
                self._add(place, "", Role.WEIGHT, parameter)
                for optimizer in self._optimizers if self._with_state else ():
                    for key, state in optimizer.state.get(parameter, {}).items():
                        if is_real(state) and key != "step":
                            self._add(place, f".{key}", Role.OPTIMIZER, state)
        shares = {} if skipped else dict(item for updates in self.now.updates for item in updates.shares())
        for name, found in self.now.measured.items():
            if skipped and found.role is Role.GRADIENT:
                continue
            summary, place = collect(found.parts), found.place
            values, stored = summary.values, found.format.name
            shared = value_measures(values) | {
                "position": max(found.role.rank - 2, 0) * self.layers.count + place.position,
                "name": name,
                "module": place.module,
                "op": "cast",
                "layer_class": place.layer_class,
                "op_type": place.op_type,
                "role": found.role,
                "shape": found.shape,
                "dtype": stored,
                "reference": stored,
                "is_mask": infinities_are_mask(values, name, found.role, running=True),
            }
            for format, damage in zip(self._formats, summary.damage, strict=True):
                own = cast_measures(values, damage, found.format, format) | shares.get((name, format.name), {})
                yield shared | own | {"format": format.name}
