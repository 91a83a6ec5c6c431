"""Turns what happens during a training step into its rows and its note.

A row describes one tensor in one format, and only recorded steps have rows. The note is a dict that every step has,
with its loss, gradient norm and any fault.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.private import next_node_number, scaler_is_on
from numstab_core.backends.torch.tree import is_real
from numstab_core.numerics.formats import Format
from numstab_core.results.update_links import Links
from numstab_core.results.vocabulary import Role
from numstab_core.training.recording.failures import fault_notes
from numstab_core.training.recording.failures.diagnosis import (
    Diagnosis,
    Fault,
    diagnose,
    non_finite_weight,
    ops_of_loss,
)
from numstab_core.training.recording.failures.replay import ModelCall
from numstab_core.training.recording.measuring.following import UpdateFollower
from numstab_core.training.recording.measuring.hand_updated import HandUpdatedState
from numstab_core.training.recording.measuring.rescaling import PendingRescale, prepare_rescale
from numstab_core.training.recording.measuring.step_tensors import StepTensors
from numstab_core.training.recording.measuring.update_sampling import UpdateSampler
from numstab_core.training.recording.stacks import EngineStep, copies_of, is_sharded, rank_and_world_size
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_MOST_CALLS, _MOST_LOSSES = 256, 100_000  # in a step. They bound the memory if a loop stops calling `step`.
_MOST_SIDE_CALLS = 2
_RESCALE_INTERVAL = 20  # steps at least. Running one again costs as much as the step itself.


@dataclass
class StepObservations:
    """What has been seen since the last call of `step`."""

    tensors: StepTensors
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
    updates: list[UpdateSampler] = field(default_factory=list)
    engine: EngineStep | None = None  # DeepSpeed's
    has_fp16: bool = False  # among the modules' outputs
    outputs: list[Tensor] = field(default_factory=list)  # of the last call, while it is due to be run again
    rescale: PendingRescale | None = None
    rescaled: StepTensors | None = None  # its gradients, with nothing flushed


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
        self._hand_updated = HandUpdatedState(layers)
        self._follower = UpdateFollower(layers)
        self._may_underflow = False  # whether the last recorded step had an fp16 gradient that was all subnormal
        self._steps_since_rescale = _RESCALE_INTERVAL
        self.now = StepObservations(StepTensors(layers, formats), recorded=False)
        # Called once, before training first touches the model.
        self.on_start: Callable[[], None] | None = None
        # Called while a failing step's weights still stand. It is None after the first failure.
        self.on_diagnosis: Callable[[Diagnosis], None] | None = None
        self._has_stepped = False
        self._has_dropped = False

    @property
    def has_optimizer_state(self) -> bool:
        return any(getattr(optimizer, "state", None) for optimizer in self._optimizers)

    def begin_step(self, recorded: bool) -> None:
        self.now = StepObservations(StepTensors(self.layers, self._formats), recorded)
        self._steps_since_rescale += 1

    def before_call(self) -> None:
        """Tell the recorder, the first time, that training has begun."""
        start = self.on_start
        if start:
            self.on_start = None
            start()

    def on_call(self, call: ModelCall, outputs: list[Tensor]) -> None:
        """Keep an outermost call that built a graph, in case it must be run again."""
        now = self.now
        losses = [output.detach() for output in outputs if not output.dim()]
        is_due = now.recorded and now.has_fp16 and self._steps_since_rescale >= _RESCALE_INTERVAL and not now.engine
        now.outputs = outputs if is_due else []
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

    def on_engine(self, engine: Any) -> None:
        if self.now.engine is None:
            self.now.engine = EngineStep(engine)
            self.now.scale = self.now.engine.scale
            self.now.learning_rate = self.now.engine.learning_rate()

    def on_engine_backward(self, *args: Any, **kwargs: Any) -> None:
        if self.now.engine:
            self.now.engine.add_loss(*args, **kwargs)

    def before_backward(self, losses: list[Tensor]) -> None:
        now = self.now
        self._follower.before_backward(losses)
        outputs, now.outputs = now.outputs, []
        if outputs and len(losses) == 1 and losses[0].numel() == 1 and (self._scale() == 1 or self._may_underflow):
            now.rescale = prepare_rescale(now.calls[-1], outputs, losses[0])

    def on_loss(self, loss: Tensor) -> None:
        """Keep the loss that a backward pass began from. Only the latest keeps its graph."""
        self.now.losses = [*(earlier.detach() for earlier in self.now.losses[-_MOST_LOSSES:]), loss]
        self._rescale()

    def _rescale(self) -> None:
        """Run the step again at a higher loss scale, if its gradients may have been flushed."""
        now = self.now
        pending, now.rescale = now.rescale, None
        if pending and now.tensors.has_subnormal_gradient(self._scale()):
            self._steps_since_rescale = 0
            with suppress(Exception):  # the user's model can raise anything, and the advice then says what is unknown
                now.rescaled = pending.gradients(self.layers, now.tensors, self._scale())

    def on_loss_gradient(self, gradient: Tensor | None) -> None:
        """Keep the sum of a gradient that the loss sends into one of the model's outputs."""
        if gradient is not None and len(self.now.loss_gradients) < _MOST_CALLS:
            self.now.loss_gradients.append(fault_notes.sum_of(gradient))

    def seen_loss(self) -> float:
        """Return the unscaled sum of the losses that the step's backward passes began from, or NaN if none did."""
        if self.now.engine and self.now.engine.losses:
            return sum(self.now.engine.losses)
        return self._scaled_loss() / (self._scale() or math.nan)

    def _scaled_loss(self) -> float:
        return sum(float(loss.detach()) for loss in self.now.losses) if self.now.losses else math.nan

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

    def _norms(self) -> fault_notes.Norms:
        return {} if self.now.engine else self.now.norms or fault_notes.gradient_norms(self.layers)

    def _scale(self) -> float:
        """Return this step's loss scale, or 1 without a scaler."""
        if self.now.scale is None and self._scaler is not None and scaler_is_on(self._scaler):
            self.on_scaler(self._scaler)
        return 1.0 if self.now.scale is None else self.now.scale

    def wants_gradient(self, watched: WatchedTensor) -> bool:
        return self.now.recorded and watched.included

    def on_output(self, watched: WatchedTensor, value: Tensor) -> None:
        self.now.output_sums.note(watched, value)
        self.now.has_fp16 |= value.dtype == torch.float16
        if self.now.recorded and watched.included:
            self.now.tensors.add(watched, Role.ACTIVATION, value)

    def on_hooked_output(self, watched: WatchedTensor, value: Tensor) -> None:
        self.now.output_sums.note(watched, value)

    def on_output_gradient(self, watched: WatchedTensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.now.tensors.add(watched, Role.GRADIENT, gradient, self._scale())

    def on_scaler(self, scaler: Any) -> None:
        if self.now.scale is None:
            self.now.scale = float(scaler.get_scale())

    def after_backward(self) -> None:
        """Take the gradients' norms and summaries, before the loop can unscale or clip them."""
        if self.now.engine:
            return
        self.now.norms = fault_notes.gradient_norms(self.layers)
        self._follower.after_backward(self.now.norms)
        scale = self._scale()
        self.now.gradient_versions = fault_notes.gradient_versions(self.layers)
        if self.now.recorded:
            self.now.tensors.add_weight_gradients(scale)
        if not self._optimizers:  # then nothing will tell when the weights change
            self._diagnose_if_not_finite()

    def before_unscaling(self, optimizer: Optimizer, scaler: Any) -> None:
        self._follower.before_unscaling(optimizer, scaler)

    def before_update(self, optimizer: Optimizer) -> None:
        """Sample the weights before an optimizer's step. An optimizer that holds any of them is adopted."""
        if optimizer not in self._optimizers:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if {id(weight) for _, weight in self.layers.parameters}.isdisjoint(map(id, parameters)):
                return
            self._optimizers.append(optimizer)
        self.now.learning_rate = self._learning_rate()  # a scheduler may have moved it by the time of `step`
        self._diagnose_if_not_finite()
        self._follower.before_update(optimizer, self.now.norms or {}, self.now.scale)
        if self.now.recorded:
            names = {id(weight): watched.name for watched, weight in self.layers.parameters if watched.included}
            self.now.updates.append(UpdateSampler(optimizer, names))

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
            latest_norms = fault_notes.gradient_norms(self.layers)
            fault = now.output_sums.fault(loss, latest_norms)
            if fault:
                norms = latest_norms
        if fault:
            fault = self._explain(fault, given_loss)
        self._has_stepped = True

        note: dict[str, Any] = {
            "loss": loss,
            **self._total_norm(norms),
            "learning_rate": self._learning_rate() if now.learning_rate is None else now.learning_rate,
            "loss_scale": now.scale,
            "skipped": now.scale is not None and not all(map(math.isfinite, norms.values())),
        }
        if now.engine and note["grad_norm"] == math.inf:
            note["skipped"] = True
            fault = fault or {"phase": "unknown", "name": "gradient norm", "module": "", "value": math.inf}
        links = self._links(loss)
        if links:
            note["links"] = msgspec.to_builtins(links)
        if now.rescaled:
            note["rescaled"] = True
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

    def _links(self, loss: float) -> Links | None:
        now = self.now
        links = self._follower.end_step(self._optimizers, now.output_sums.modules())
        if links is None:
            return None
        handovers = links.handovers
        if now.engine:
            handover = now.engine.handover(self._scaled_loss())
            handovers = [handover] if handover else []
        elif now.scale and loss and self._scaled_loss() == loss:
            # The backward pass began from the loss as it was, so its gradients never carried the scale.
            handovers = [replace(handover, computed=handover.computed * now.scale) for handover in handovers]
        return replace(links, handovers=handovers)

    def _total_norm(self, norms: fault_notes.Norms) -> dict[str, float | None]:
        """Return a note's `grad_norm`, or for sharded weights its `norm_part`, whose squares add up over the ranks."""
        if self.now.engine:
            return {"grad_norm": self.now.engine.gradient_norm()}
        world_size = rank_and_world_size()[1]
        weights = self.layers.parameters
        if norms and world_size > 1 and any(is_sharded(weight) for _, weight in weights):
            parts = (norms.get(watched, 0.0) / math.sqrt(copies_of(weight, world_size)) for watched, weight in weights)
            return {"grad_norm": None, "norm_part": math.hypot(*parts)}
        has_nan = any(map(math.isnan, norms.values()))
        return {"grad_norm": (math.nan if has_nan else math.hypot(*norms.values())) if norms else None}

    def rows(self, skipped: bool) -> list[dict[str, Any]]:
        """Return the rows of the step that is ending, one for each tensor and format.

        The gradients of a step that the scaler `skipped` overflowed by design, and are left out.
        """
        now = self.now
        if not (now.recorded and now.norms) and not now.engine:  # the backward pass's end was not seen, or not measured
            now.tensors.add_weight_gradients(1.0)
        self._may_underflow = now.has_fp16 and now.tensors.has_subnormal_gradient(self._scale())
        if now.rescaled:
            now.tensors.replace_from(now.rescaled)
        self._add_weights_and_state()
        lost: dict[tuple[str, str], dict[str, float]] = {}
        if not skipped:
            for sampler in now.updates:
                lost.update(sampler.shares())
        for watched, state, share in self._hand_updated.lost_updates():
            lost[watched.name, format_of_dtype(state.dtype).name] = {"lost_updates": share}
            if not isinstance(state, torch.nn.Parameter):
                now.tensors.add(watched, Role.WEIGHT, state)
        return list(now.tensors.rows(lost, with_gradients=not skipped))

    def _add_weights_and_state(self) -> None:
        tensors = self.now.tensors
        optimizers = self._optimizers if self._with_state else []
        for watched, parameter in self.layers.parameters:
            if not watched.included:
                continue
            tensors.add(watched, Role.WEIGHT, parameter)
            for optimizer in optimizers:
                for key, state in optimizer.state.get(parameter, {}).items():
                    if is_real(state) and key != "step":
                        tensors.add(watched, Role.OPTIMIZER, state, suffix=f".{key}")
        for watched, statistic in self.layers.non_finite_statistics():
            tensors.add(watched, Role.WEIGHT, statistic)
