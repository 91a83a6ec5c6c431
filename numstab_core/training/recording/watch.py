"""Turns what happens during a training step into its rows and its note."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.private import next_node_number, scaler_is_on
from numstab_core.backends.torch.tree import is_real
from numstab_core.numerics.arrays import DTYPES, torch_type_name
from numstab_core.numerics.formats import Format, format_of
from numstab_core.numerics.masks import infinities_are_mask
from numstab_core.numerics.measures import cast_measures, value_measures
from numstab_core.results.vocabulary import Role
from numstab_core.training.recording import fault_notes
from numstab_core.training.recording.averages import Averages
from numstab_core.training.recording.diagnosis import Diagnosis, Fault, diagnose, ops_of_loss, spoilt_weight
from numstab_core.training.recording.on_device import PartialSummary, collect, measure
from numstab_core.training.recording.replay import ModelCall
from numstab_core.training.recording.update_sampling import UpdateSampler
from numstab_core.training.recording.watched_layers import Layers, Place

_MOST_CALLS, _MOST_LOSSES = 256, 100_000  # in a step. They bound the memory if a loop stops calling `step`.
_MOST_SIDE_CALLS = 2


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
    norms: fault_notes.Norms | None = None  # at the end of the last backward pass: still scaled, and not yet clipped
    mark: list[tuple[int, int]] = field(default_factory=list)  # of the gradients then
    calls: list[ModelCall] = field(default_factory=list)
    ends: list[list[Tensor]] = field(default_factory=list)  # of each call: its losses, and the sum of its output
    side_calls: list[ModelCall] = field(default_factory=list)  # the last few without a graph
    last_node: int = 0  # autograd's number, at the end of the last call
    losses: list[Tensor] = field(default_factory=list)  # that backward passes began from, and so scaled
    loss_ops: dict[str, None] = field(default_factory=dict)  # those that can fail, in all losses but the last
    loss_gradients: list[Tensor] = field(default_factory=list)  # one sum for each of the model's outputs
    diagnosis: Diagnosis | None = None
    sentinel: fault_notes.Sentinel = field(default_factory=fault_notes.Sentinel)
    measured: dict[str, _Summarised] = field(default_factory=dict)
    updates: list[UpdateSampler] = field(default_factory=list)


class Watch:
    """Listens to the hooks, and turns what it heard into a step's rows and note."""

    def __init__(
        self, layers: Layers, formats: tuple[Format, ...], optimizer: Optimizer | None, scaler: Any, with_state: bool
    ) -> None:
        self.layers, self._formats, self._scaler, self._with_state = layers, formats, scaler, with_state
        self._optimizers = [optimizer] if optimizer else []
        self._ids = {id(parameter) for _, parameter in layers.parameters}
        self._wanted = {id(parameter): place.name for place, parameter in layers.parameters if place.wanted}
        self._averages, self.now = Averages(layers), StepObservations(False)
        self.on_start: Callable[[], None] | None = None  # called once, before training first touches the model
        self.on_diagnosis: Callable[[Diagnosis], None] | None = None  # the same, while a failing step's weights stand
        self._has_stepped = self._has_dropped = False

    @property
    def has_optimizer_state(self) -> bool:
        return any(getattr(optimizer, "state", None) for optimizer in self._optimizers)

    def before_call(self) -> None:
        if start := self.on_start:
            self.on_start = None
            start()

    def on_call(self, call: ModelCall, losses: list[Tensor]) -> None:
        now = self.now
        if now.losses:  # its graph is let go, and then the next call's cannot be told from it
            now.loss_ops |= dict.fromkeys(ops_of_loss(now.losses[-1], now.last_node))
            now.losses[-1] = now.losses[-1].detach()
        now.calls = [*now.calls[1 - _MOST_CALLS :], call]
        now.ends = [*now.ends[1 - _MOST_CALLS :], [*losses, *now.sentinel.latest()]]
        now.last_node = next_node_number()

    def on_side_call(self, call: ModelCall) -> None:
        """One that is given an object, such as a cache, would keep too much alive."""
        if all(isinstance(x, Tensor | float | int | None) for x in (*call.inputs.args, *call.inputs.kwargs.values())):
            self.now.side_calls = [*self.now.side_calls, call][-_MOST_SIDE_CALLS:]

    def on_loss(self, loss: Tensor) -> None:
        self.now.losses = [*(each.detach() for each in self.now.losses[-_MOST_LOSSES:]), loss]

    def on_loss_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None and len(self.now.loss_gradients) < _MOST_CALLS:
            self.now.loss_gradients.append(fault_notes.sum_of(gradient))

    def seen_loss(self) -> float:
        """The sum of those that the step's backward passes began from."""
        scale = self._scale() or math.nan
        return sum(float(loss.detach()) for loss in self.now.losses) / scale if self.now.losses else math.nan

    def _diagnose(self) -> None:
        if self.on_diagnosis and (now := self.now).diagnosis is None:
            side_calls = () if math.isfinite(self.seen_loss()) else now.side_calls
            weight = spoilt_weight(self.layers, self._optimizers, self._has_stepped)
            now.diagnosis = Diagnosis(weight, None) if weight else diagnose(now.calls, side_calls)
            self.on_diagnosis(now.diagnosis)

    def _spoilt_calls(self) -> list[ModelCall]:
        pairs = zip(self.now.calls, self.now.ends, strict=True)
        return [call for call, ends in pairs if not all(float(end) < math.inf for end in ends)]

    def is_failing(self) -> bool:
        """Whether a step that has not ended has gone wrong, or the last update has, as the run's first failure."""
        if self.on_start or not self.on_diagnosis:
            return False
        norms = self._norms().values() if self.now.norms and self.now.scale is None else ()
        weight = spoilt_weight(self.layers, self._optimizers, self._has_stepped)
        return bool(weight or self._spoilt_calls()) or not all(map(math.isfinite, norms))

    def _dropped(self) -> Fault | None:
        """The run's first call that was not finite, in a step that was. Some call must have had no backward pass."""
        if self._has_dropped or not self.on_diagnosis or len(self.now.calls) <= len(self.now.losses):
            return None
        if calls := self._spoilt_calls():
            self._has_dropped = True
            self.on_diagnosis(found := diagnose(calls[:1]))
            return found.fault
        return None

    def _diagnose_if_spoilt(self) -> None:
        """A scaler will skip such a step, and `note` then finds the weights unchanged."""
        if self.on_diagnosis and self.now.scale is None and not all(map(math.isfinite, self._norms().values())):
            self._diagnose()

    def _norms(self) -> dict[Place, float]:
        return fault_notes.fetched(self.now.norms or fault_notes.gradient_norms(self.layers))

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
        self.now.norms, scale = fault_notes.gradient_norms(self.layers), self._scale()
        self.now.mark = fault_notes.gradients_mark(self.layers)
        if self.now.recorded:
            self._add_gradients(scale)
        if not self._optimizers:  # then nothing will tell when the weights change
            self._diagnose_if_spoilt()

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            if not any(id(p) in self._ids for group in optimizer.param_groups for p in group["params"]):
                return
            self._optimizers.append(optimizer)
        self.now.learning_rate = self._learning_rate()  # a scheduler may have moved it by the time of `step`
        self._diagnose_if_spoilt()
        if self.now.recorded:
            self.now.updates.append(UpdateSampler(optimizer, self._wanted))

    def _learning_rate(self) -> float | None:
        return max((float(rate) for rate in self._settings("lr") if rate is not None), default=None)

    def _settings(self, name: str) -> list[Any]:
        return [group.get(name) for optimizer in self._optimizers for group in optimizer.param_groups]

    def _explained(self, fault: Fault, loss: Any) -> Fault:
        """With what running the step again shows. Gradients that overflow under a loss scale are meant to."""
        now = self.now
        if self.on_diagnosis is None or (fault["phase"] == "backward" and (now.scale or 0) > 1):
            return fault
        self._diagnose()
        found = now.diagnosis.fault if now.diagnosis else None
        after_the_model = fault["phase"] == "backward" and not all(bool(x.isfinite()) for x in now.loss_gradients)
        if found and (found["phase"] != "backward" or (fault["phase"] == "backward" and not after_the_model)):
            return found | {"value": found["value"] if "origin" not in found else fault["value"]}
        if fault["phase"] != "loss" and not after_the_model:
            return fault
        ends = [each for each in (loss, *now.losses[-1:]) if isinstance(each, Tensor) and each.grad_fn]
        latest = ops_of_loss(ends[0], now.last_node) if ends and now.calls else []
        suspects = list(now.loss_ops | dict.fromkeys(latest))
        return fault | {"phase": "loss", "suspects": suspects, "in_gradient": after_the_model}

    def note(self, loss: float, given: Any) -> dict[str, Any]:
        """`given` is the loss as the loop has it."""
        now, scale = self.now, self._scale() or math.nan
        norms = {place: norm / scale for place, norm in self._norms().items()} if now.norms else self._norms()
        fault = now.sentinel.fault(loss, norms)
        if not fault and now.norms and fault_notes.gradients_mark(self.layers) != now.mark:
            latest = fault_notes.fetched(fault_notes.gradient_norms(self.layers))  # as the optimizer saw them
            norms = latest if (fault := now.sentinel.fault(loss, latest)) else norms
        fault, self._has_stepped = fault and self._explained(fault, given), True
        note: dict[str, Any] = {
            "loss": loss,
            "grad_norm": math.sqrt(sum(norm * norm for norm in norms.values())) if norms else None,
            "learning_rate": self._learning_rate() if now.learning_rate is None else now.learning_rate,
            "loss_scale": now.scale,
            "skipped": now.scale is not None and not all(map(math.isfinite, norms.values())),
        }
        if now.calls and (autocast := now.calls[-1].conditions.autocast):
            note["autocast"] = format_of_dtype(autocast).name
        if norms:
            note["largest"] = max(norms, key=norms.__getitem__).module
        if now.recorded:
            note["eps"] = min((eps for eps in self._settings("eps") if isinstance(eps, float)), default=None)
        if not fault and (dropped := self._dropped()):
            note["dropped"] = dropped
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
        for place, statistic in self.layers.spoilt_statistics():
            self._add(place, "", Role.WEIGHT, statistic)
        shares = {} if skipped else dict(item for updates in self.now.updates for item in updates.shares())
        shares.update(self._averages.shares())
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
