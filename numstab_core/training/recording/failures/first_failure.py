"""Decides when a failing step is run again, and what its note then says. Only a run's first failure is."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numstab_core.results.training.curves import Fault
from numstab_core.training.recording.failures.diagnosis import Diagnosis, diagnose, non_finite_weight, ops_of_loss
from numstab_core.training.recording.observations import StepObservations


class FirstFailure:
    """Looks out for the first step that is not finite, until the Recorder sets `is_past`.

    `optimizers` is the StepObserver's own list, which grows as optimizers are noticed.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._has_dropped = False
        self.has_stepped = False  # from then on, a weight that is not finite is the optimizer's fault
        self.is_past = False
        # Called while the failing step's weights still stand.
        self.on_diagnosis: Callable[[Diagnosis], None] = lambda diagnosis: None

    def _weight_fault(self, now: StepObservations) -> Fault | None:
        return non_finite_weight(now.layers, self._optimizers, self.has_stepped)

    def _diagnose(self, now: StepObservations) -> Diagnosis:
        """Find the cause of this step's failure, once, and hand it to `on_diagnosis`."""
        if now.diagnosis is None:
            side_calls = () if math.isfinite(now.unscaled_loss()) else now.side_calls
            weight_fault = self._weight_fault(now)
            now.diagnosis = Diagnosis(weight_fault, call=None) if weight_fault else diagnose(now.calls, side_calls)
            self.on_diagnosis(now.diagnosis)
        return now.diagnosis

    def before_weights_change(self, now: StepObservations) -> None:
        """Diagnose now if a gradient is not finite, since the update is about to ruin the weights.

        With a scaler that can wait: it skips such a step, so the weights still stand when the step ends.
        """
        if not self.is_past and now.scale is None and not all(map(math.isfinite, now.known_norms().values())):
            self._diagnose(now)

    def is_under_way(self, now: StepObservations) -> bool:
        """Whether a step that has not ended has gone wrong, or the last update has."""
        if self.is_past:
            return False
        norms = now.known_norms().values() if now.norms and now.scale is None else ()
        return bool(self._weight_fault(now) or now.non_finite_calls()) or not all(map(math.isfinite, norms))

    def dropped_batch(self, now: StepObservations) -> Fault | None:
        """Return the fault of a call that was not finite and that the loop left out, the first time that happens."""
        every_call_had_a_backward = len(now.calls) <= len(now.losses)
        if self._has_dropped or self.is_past or every_call_had_a_backward:
            return None
        calls = now.non_finite_calls()
        if not calls:
            return None
        self._has_dropped = True
        diagnosis = diagnose(calls[:1])
        self.on_diagnosis(diagnosis)
        return diagnosis.fault

    def explain(self, now: StepObservations, fault: Fault, given_loss: Any) -> Fault:
        """Refine a fault that the cheap checks found, with what running the step again shows."""
        in_backward = fault["phase"] == "backward"
        if self.is_past or (in_backward and (now.scale or 0) > 1):  # scaled gradients may overflow
            return fault
        replayed = self._diagnose(now).fault
        from_the_loss = in_backward and not all(bool(total.isfinite()) for total in now.loss_gradients)
        if replayed and (replayed["phase"] != "backward" or (in_backward and not from_the_loss)):
            return replayed | {"value": fault["value"]} if "origin" in replayed else replayed
        if fault["phase"] != "loss" and not from_the_loss:
            return fault
        with_graph = [loss for loss in (given_loss, *now.losses[-1:]) if isinstance(loss, Tensor) and loss.grad_fn]
        latest_ops = ops_of_loss(with_graph[0], now.last_node) if with_graph and now.calls else []
        suspects = list(now.loss_ops | dict.fromkeys(latest_ops))
        return fault | {"phase": "loss", "suspects": suspects, "in_gradient": from_the_loss}
