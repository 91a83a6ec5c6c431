"""Turns what happens during a training step into its rows and its note.

A row describes one tensor in one format, and only recorded steps have rows. The note is a dict that every step has,
with its loss, gradient norm and any fault.
"""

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
from numstab_core.training.recording.averages import FrozenAverages
from numstab_core.training.recording.diagnosis import Diagnosis, Fault, diagnose, non_finite_weight, ops_of_loss
from numstab_core.training.recording.on_device import PartialSummary, collect, measure
from numstab_core.training.recording.replay import ModelCall
from numstab_core.training.recording.update_sampling import UpdateSampler
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_MOST_CALLS, _MOST_LOSSES = 256, 100_000  # in a step. They bound the memory if a loop stops calling `step`.
_MOST_SIDE_CALLS = 2
_SECTIONS = {Role.GRADIENT: 1, Role.OPTIMIZER: 2}  # of the positions: these follow the weights and the activations


@dataclass
class _Summarised:
    """One tensor of a step. An output has parts from each time that its module ran."""

    watched: WatchedTensor
    role: Role
    shape: tuple[int, ...]
    format: Format
    parts: list[PartialSummary]


@dataclass
class StepObservations:
    """What has been seen since the last call of `step`."""

    recorded: bool  # whether this step's tensors are measured
    scale: float | None = None  # the loss scale; None without a scaler
    learning_rate: float | None = None
    norms: fault_notes.Norms | None = None  # at the end of the last backward pass: still scaled, and not yet clipped
    gradient_versions: list[tuple[int, int]] = field(default_factory=list)  # of the gradients then
    calls: list[ModelCall] = field(default_factory=list)
    call_results: list[list[Tensor]] = field(default_factory=list)  # each call's losses, and its output's sum
    side_calls: list[ModelCall] = field(default_factory=list)  # the last few without a graph
    last_node: int = 0  # autograd's number, at the end of the last call
    losses: list[Tensor] = field(default_factory=list)  # that backward passes began from, and so scaled
    loss_ops: dict[str, None] = field(default_factory=dict)  # those that can fail, in all losses but the last
    loss_gradients: list[Tensor] = field(default_factory=list)  # one sum for each of the model's outputs
    diagnosis: Diagnosis | None = None
    output_sums: fault_notes.OutputSums = field(default_factory=fault_notes.OutputSums)
    measured: dict[str, _Summarised] = field(default_factory=dict)
    updates: list[UpdateSampler] = field(default_factory=list)


class StepObserver:
    """Listens to the hooks during a step, and then gives the Recorder that step's `note` and `rows`."""

    def __init__(
        self,
        layers: WatchedLayers,
        formats: tuple[Format, ...],
        optimizer: Optimizer | None,
        scaler: Any,
        with_state: bool,
    ) -> None:
        self.layers = layers
        self._formats = formats
        self._scaler = scaler
        self._with_state = with_state  # whether the optimizer's state is measured too
        self._optimizers = [optimizer] if optimizer else []
        self._parameter_ids = {id(parameter) for _, parameter in layers.parameters}
        self._included_names = {
            id(parameter): watched.name for watched, parameter in layers.parameters if watched.included
        }
        self._averages = FrozenAverages(layers)
        self.now = StepObservations(recorded=False)
        # Called once, before training first touches the model.
        self.on_start: Callable[[], None] | None = None
        # Called while a failing step's weights still stand. It is None after the first failure.
        self.on_diagnosis: Callable[[Diagnosis], None] | None = None
        self._has_stepped = False
        self._has_dropped = False

    @property
    def has_optimizer_state(self) -> bool:
        return any(getattr(optimizer, "state", None) for optimizer in self._optimizers)

    def before_call(self) -> None:
        """Tell the recorder, the first time, that training has begun."""
        start = self.on_start
        if start:
            self.on_start = None
            start()

    def on_call(self, call: ModelCall, losses: list[Tensor]) -> None:
        """Keep an outermost call that built a graph, in case it must be run again. `losses` are its scalar outputs."""
        now = self.now
        if now.losses:  # its graph is let go, and then the next call's cannot be told from it
            now.loss_ops |= dict.fromkeys(ops_of_loss(now.losses[-1], now.last_node))
            now.losses[-1] = now.losses[-1].detach()
        now.calls = [*now.calls[1 - _MOST_CALLS :], call]
        now.call_results = [*now.call_results[1 - _MOST_CALLS :], [*losses, *now.output_sums.latest()]]
        now.last_node = next_node_number()

    def on_side_call(self, call: ModelCall) -> None:
        """Keep a call that built no graph, unless it was given an object such as a cache, which would stay alive."""
        arguments = (*call.inputs.args, *call.inputs.kwargs.values())
        if all(isinstance(argument, Tensor | float | int | None) for argument in arguments):
            self.now.side_calls = [*self.now.side_calls, call][-_MOST_SIDE_CALLS:]

    def on_loss(self, loss: Tensor) -> None:
        """Keep the loss that a backward pass began from. Only the latest keeps its graph."""
        self.now.losses = [*(earlier.detach() for earlier in self.now.losses[-_MOST_LOSSES:]), loss]

    def on_loss_gradient(self, gradient: Tensor | None) -> None:
        """Keep the sum of a gradient that the loss sends into one of the model's outputs."""
        if gradient is not None and len(self.now.loss_gradients) < _MOST_CALLS:
            self.now.loss_gradients.append(fault_notes.sum_of(gradient))

    def seen_loss(self) -> float:
        """Return the unscaled sum of the losses that the step's backward passes began from, or NaN if none did."""
        scale = self._scale() or math.nan
        return sum(float(loss.detach()) for loss in self.now.losses) / scale if self.now.losses else math.nan

    def _diagnose(self) -> None:
        """Find the cause of this step's failure, once, and hand it to `on_diagnosis`."""
        now = self.now
        if not self.on_diagnosis or now.diagnosis is not None:
            return
        side_calls = () if math.isfinite(self.seen_loss()) else now.side_calls
        weight_fault = non_finite_weight(self.layers, self._optimizers, self._has_stepped)
        now.diagnosis = Diagnosis(weight_fault, call=None) if weight_fault else diagnose(now.calls, side_calls)
        self.on_diagnosis(now.diagnosis)

    def _non_finite_calls(self) -> list[ModelCall]:
        pairs = zip(self.now.calls, self.now.call_results, strict=True)
        return [call for call, results in pairs if not all(float(result) < math.inf for result in results)]

    def is_failing(self) -> bool:
        """Whether a step that has not ended has gone wrong, or the last update has, as the run's first failure."""
        if self.on_start or not self.on_diagnosis:
            return False
        norms = self._norms().values() if self.now.norms and self.now.scale is None else ()
        weight_fault = non_finite_weight(self.layers, self._optimizers, self._has_stepped)
        return bool(weight_fault or self._non_finite_calls()) or not all(map(math.isfinite, norms))

    def _dropped_batch(self) -> Fault | None:
        """Return the fault of a call that was not finite and that the loop left out, the first time that happens."""
        every_call_had_a_backward = len(self.now.calls) <= len(self.now.losses)
        if self._has_dropped or not self.on_diagnosis or every_call_had_a_backward:
            return None
        calls = self._non_finite_calls()
        if not calls:
            return None
        self._has_dropped = True
        diagnosis = diagnose(calls[:1])
        self.on_diagnosis(diagnosis)
        return diagnosis.fault

    def _diagnose_if_not_finite(self) -> None:
        """Diagnose now if a gradient is not finite, since the update is about to ruin the weights.

        With a scaler that can wait: it skips such a step, and `note` finds the weights unchanged.
        """
        if self.on_diagnosis and self.now.scale is None and not all(map(math.isfinite, self._norms().values())):
            self._diagnose()

    def _norms(self) -> dict[WatchedTensor, float]:
        return fault_notes.fetch_norms(self.now.norms or fault_notes.gradient_norms(self.layers))

    def _scale(self) -> float:
        """Return this step's loss scale, or 1 without a scaler."""
        if self.now.scale is None and self._scaler is not None and scaler_is_on(self._scaler):
            self.on_scaler(self._scaler)
        return 1.0 if self.now.scale is None else self.now.scale

    def _add(self, watched: WatchedTensor, suffix: str, role: Role, tensor: Tensor, scale: float = 1.0) -> None:
        """Measure `tensor / scale`, and add it to what this step has under that name."""
        type_name = torch_type_name(tensor)
        format = format_of(DTYPES[type_name]) if type_name in DTYPES else None
        if not format:
            return
        parts = measure(tensor, self._formats, scale)
        if parts:
            empty = _Summarised(watched, role, shape=tuple(tensor.shape), format=format, parts=[])
            self.now.measured.setdefault(watched.name + suffix, empty).parts.extend(parts)

    def _add_gradients(self, scale: float) -> None:
        for watched, parameter in self.layers.parameters:
            if watched.included and parameter.grad is not None:
                self.now.measured.pop(f"{watched.name}.grad", None)  # it has accumulated since
                self._add(watched, ".grad", Role.GRADIENT, parameter.grad, scale)

    def wants_gradient(self, watched: WatchedTensor) -> bool:
        return self.now.recorded and watched.included

    def on_output(self, watched: WatchedTensor, value: Tensor) -> None:
        self.now.output_sums.note(watched, value)
        if self.now.recorded and watched.included:
            self._add(watched, "", Role.ACTIVATION, value)

    def on_output_gradient(self, watched: WatchedTensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._add(watched, ".grad", Role.GRADIENT, gradient, self._scale())

    def on_scaler(self, scaler: Any) -> None:
        if self.now.scale is None:
            self.now.scale = float(scaler.get_scale())

    def after_backward(self) -> None:
        """Take the gradients' norms and summaries, before the loop can unscale or clip them."""
        self.now.norms = fault_notes.gradient_norms(self.layers)
        scale = self._scale()
        self.now.gradient_versions = fault_notes.gradient_versions(self.layers)
        if self.now.recorded:
            self._add_gradients(scale)
        if not self._optimizers:  # then nothing will tell when the weights change
            self._diagnose_if_not_finite()

    def before_update(self, optimizer: Optimizer) -> None:
        """Sample the weights before an optimizer's step. An optimizer that holds any of them is adopted."""
        if optimizer not in self._optimizers:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if not any(id(parameter) in self._parameter_ids for parameter in parameters):
                return
            self._optimizers.append(optimizer)
        self.now.learning_rate = self._learning_rate()  # a scheduler may have moved it by the time of `step`
        self._diagnose_if_not_finite()
        if self.now.recorded:
            self.now.updates.append(UpdateSampler(optimizer, self._included_names))

    def _learning_rate(self) -> float | None:
        return max((float(rate) for rate in self._optimizer_settings("lr") if rate is not None), default=None)

    def _optimizer_settings(self, name: str) -> list[Any]:
        return [group.get(name) for optimizer in self._optimizers for group in optimizer.param_groups]

    def _explain(self, fault: Fault, given_loss: Any) -> Fault:
        """Refine a fault that the cheap checks found, with what running the step again shows."""
        now = self.now
        in_backward = fault["phase"] == "backward"
        if self.on_diagnosis is None or (in_backward and (now.scale or 0) > 1):  # scaled gradients may overflow
            return fault
        self._diagnose()
        replayed = now.diagnosis.fault if now.diagnosis else None
        from_the_loss = in_backward and not all(bool(total.isfinite()) for total in now.loss_gradients)
        if replayed and (replayed["phase"] != "backward" or (in_backward and not from_the_loss)):
            return replayed | {"value": fault["value"]} if "origin" in replayed else replayed
        if fault["phase"] != "loss" and not from_the_loss:
            return fault
        with_graph = [loss for loss in (given_loss, *now.losses[-1:]) if isinstance(loss, Tensor) and loss.grad_fn]
        latest_ops = ops_of_loss(with_graph[0], now.last_node) if with_graph and now.calls else []
        suspects = list(now.loss_ops | dict.fromkeys(latest_ops))
        return fault | {"phase": "loss", "suspects": suspects, "in_gradient": from_the_loss}

    def note(self, loss: float, given_loss: Any) -> dict[str, Any]:
        """Return the note of the step that is ending. `given_loss` is the loop's own object, which may have a graph."""
        now = self.now
        scale = self._scale() or math.nan
        norms = self._norms()
        if now.norms:  # they were taken while the gradients were scaled
            norms = {watched: norm / scale for watched, norm in norms.items()}
        fault = now.output_sums.fault(loss, norms)
        if not fault and now.norms and fault_notes.gradient_versions(self.layers) != now.gradient_versions:
            # The loop has changed the gradients since the backward pass, so check what the optimizer saw.
            latest_norms = fault_notes.fetch_norms(fault_notes.gradient_norms(self.layers))
            fault = now.output_sums.fault(loss, latest_norms)
            if fault:
                norms = latest_norms
        if fault:
            fault = self._explain(fault, given_loss)
        self._has_stepped = True

        note: dict[str, Any] = {
            "loss": loss,
            "grad_norm": math.sqrt(sum(norm * norm for norm in norms.values())) if norms else None,
            "learning_rate": self._learning_rate() if now.learning_rate is None else now.learning_rate,
            "loss_scale": now.scale,
            "skipped": now.scale is not None and not all(map(math.isfinite, norms.values())),
        }
        autocast = now.calls[-1].conditions.autocast if now.calls else None
        if autocast:
            note["autocast"] = format_of_dtype(autocast).name
        if norms:
            note["largest"] = max(norms, key=lambda watched: norms[watched]).module
        if now.recorded:
            note["eps"] = min((eps for eps in self._optimizer_settings("eps") if isinstance(eps, float)), default=None)
        if fault:
            note["fault"] = fault
        else:
            dropped = self._dropped_batch()
            if dropped:
                note["dropped"] = dropped
        return note

    def rows(self, skipped: bool) -> Iterator[dict[str, Any]]:
        """Yield the rows of the step that is ending, one for each tensor and format.

        The gradients of a step that the scaler `skipped` overflowed by design, and are left out.
        """
        if not (self.now.recorded and self.now.norms):  # the end of the backward pass was not seen, or not measured
            self._add_gradients(1.0)
        self._add_weights_and_state()
        lost_shares: dict[tuple[str, str], dict[str, float]] = {}
        if not skipped:
            for sampler in self.now.updates:
                lost_shares.update(sampler.shares())
        lost_shares.update(self._averages.shares())

        for name, tensor in self.now.measured.items():
            if skipped and tensor.role is Role.GRADIENT:
                continue
            summary = collect(tensor.parts)
            in_every_format = value_measures(summary.values) | self._labels(name, tensor)
            in_every_format["is_mask"] = infinities_are_mask(summary.values, name, tensor.role, running=True)
            for format, damage in zip(self._formats, summary.damage, strict=True):
                errors = cast_measures(summary.values, damage, tensor.format, format)
                yield in_every_format | errors | lost_shares.get((name, format.name), {}) | {"format": format.name}

    def _add_weights_and_state(self) -> None:
        optimizers = self._optimizers if self._with_state else []
        for watched, parameter in self.layers.parameters:
            if not watched.included:
                continue
            self._add(watched, "", Role.WEIGHT, parameter)
            for optimizer in optimizers:
                for key, state in optimizer.state.get(parameter, {}).items():
                    if is_real(state) and key != "step":
                        self._add(watched, f".{key}", Role.OPTIMIZER, state)
        for watched, statistic in self.layers.non_finite_statistics():
            self._add(watched, "", Role.WEIGHT, statistic)

    def _labels(self, name: str, tensor: _Summarised) -> dict[str, Any]:
        """Return the columns that say which tensor a row is about."""
        watched = tensor.watched
        return {
            "position": _SECTIONS.get(tensor.role, 0) * self.layers.count + watched.position,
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
