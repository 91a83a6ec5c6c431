"""Turns what was seen of a training step into its note and its rows.

The note is a dict that every step has, with its loss, gradient norm and any fault. A row describes one tensor in one
format, and only recorded steps have rows.
"""

import math
from typing import Any

import msgspec
from msgspec.structs import replace
from torch import nn

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.tree import is_real
from numstab_core.results.training.curves import Fault
from numstab_core.results.training.update_links import Links
from numstab_core.results.vocabulary import Role
from numstab_core.training.recording.failures.fault_notes import Norms, gradient_norms, gradient_versions
from numstab_core.training.recording.measuring.hand_updated import HandUpdatedState
from numstab_core.training.recording.observations import StepObservations
from numstab_core.training.recording.observer import StepObserver
from numstab_core.training.recording.stacks import copies_of, is_sharded, rank_and_world_size


class StepReporter:
    """Gives the Recorder the `note` and then the `rows` of the step that is ending."""

    def __init__(self, observer: StepObserver, with_optimizer_state: bool) -> None:
        self._observer = observer
        self._with_optimizer_state = with_optimizer_state
        self._hand_updated = HandUpdatedState(observer.layers)

    def note(self, loss: float, given_loss: Any) -> dict[str, Any]:
        """Return the step's note. `given_loss` is the loop's own object, which may have a graph."""
        observer = self._observer
        now = observer.now
        norms, fault = _norms_and_fault(now, loss)
        if fault:
            fault = observer.first_failure.explain(now, fault, given_loss)
        observer.first_failure.has_stepped = True
        note: dict[str, Any] = {
            "loss": loss,
            **_total_norm(now, norms),
            "learning_rate": observer.learning_rate() if now.learning_rate is None else now.learning_rate,
            "loss_scale": now.scale,
            "skipped": now.scale is not None and not all(map(math.isfinite, norms.values())),
        }
        if now.engine and note["grad_norm"] == math.inf:
            note["skipped"] = True
            fault = fault or {"phase": "unknown", "name": "gradient norm", "module": "", "value": math.inf}
        links = self._links(loss)
        if links:
            note["links"] = msgspec.to_builtins(links)
        if observer.rescaler.gradients:
            note["rescaled"] = True
        autocast = now.calls[-1].conditions.autocast if now.calls else None
        if autocast:
            note["autocast"] = format_of_dtype(autocast).name
        if norms:
            note["largest"] = max(norms, key=lambda watched: norms[watched]).module
        if now.recorded:
            note["eps"] = min(
                (eps for eps in observer.optimizer_settings("eps") if isinstance(eps, float)), default=None
            )
        if fault:
            note["fault"] = fault
        else:
            dropped = observer.first_failure.dropped_batch(now)
            if dropped:
                note["dropped"] = dropped
        return note

    def _links(self, loss: float) -> Links | None:
        """Return the links of the step's update, if it was followed."""
        now = self._observer.now
        links = self._observer.follower.end_step(self._observer.optimizers, now.output_sums.modules())
        if links is None:
            return None
        handovers = links.handovers
        if now.engine:
            handover = now.engine.handover(now.scaled_loss())
            handovers = [handover] if handover else []
        elif now.scale and loss and now.scaled_loss() == loss:
            # The backward pass began from the loss as it was, so its gradients never carried the scale.
            handovers = [replace(handover, computed=handover.computed * now.scale) for handover in handovers]
        return replace(links, handovers=handovers)

    def rows(self, skipped: bool) -> list[dict[str, Any]]:
        """Return the step's rows. If the scaler `skipped` it, its gradients overflowed by design, and are left out."""
        now = self._observer.now
        if not (now.recorded and now.norms) and not now.engine:  # the backward pass's end was not seen, or not measured
            now.tensors.add_weight_gradients(1.0)
        self._observer.rescaler.end_recorded_step(now)
        self._add_weights_and_state()
        lost: dict[tuple[str, str], dict[str, float]] = {}
        if not skipped:
            for sampler in now.updates:
                lost.update(sampler.shares())
        for watched, state, share in self._hand_updated.lost_updates():
            lost[watched.name, format_of_dtype(state.dtype).name] = {"lost_updates": share}
            if not isinstance(state, nn.Parameter):
                now.tensors.add(watched, Role.WEIGHT, state)
        return list(now.tensors.rows(lost, with_gradients=not skipped))

    def _add_weights_and_state(self) -> None:
        now = self._observer.now
        optimizers = self._observer.optimizers if self._with_optimizer_state else []
        for watched, parameter in now.layers.parameters:
            if not watched.included:
                continue
            now.tensors.add(watched, Role.WEIGHT, parameter)
            for optimizer in optimizers:
                for key, state in optimizer.state.get(parameter, {}).items():
                    if is_real(state) and key != "step":
                        now.tensors.add(watched, Role.OPTIMIZER, state, suffix=f".{key}")
        for watched, statistic in now.layers.non_finite_statistics():
            now.tensors.add(watched, Role.WEIGHT, statistic)


def _norms_and_fault(now: StepObservations, loss: float) -> tuple[Norms, Fault | None]:
    """Return the unscaled norms of the gradients, and where the cheap checks first find the step not finite."""
    scale = now.scale_or_one() or math.nan
    norms = now.known_norms()
    if now.norms:  # they were taken while the gradients were scaled
        norms = {watched: norm / scale for watched, norm in norms.items()}
    fault = now.output_sums.fault(loss, norms)
    if not fault and now.norms and gradient_versions(now.layers) != now.gradient_versions:
        # The loop has changed the gradients since the backward pass, so check what the optimizer saw.
        latest_norms = gradient_norms(now.layers)
        fault = now.output_sums.fault(loss, latest_norms)
        if fault:
            norms = latest_norms
    return norms, fault


def _total_norm(now: StepObservations, norms: Norms) -> dict[str, float | None]:
    """Return a note's `grad_norm`, or for sharded weights its `norm_part`, whose squares add up over the ranks."""
    if now.engine:
        return {"grad_norm": now.engine.gradient_norm()}
    if not norms:
        return {"grad_norm": None}
    _, world_size = rank_and_world_size()
    weights = now.layers.parameters
    if world_size > 1 and any(is_sharded(weight) for _, weight in weights):
        parts = (norms.get(watched, 0.0) / math.sqrt(copies_of(weight, world_size)) for watched, weight in weights)
        return {"grad_norm": None, "norm_part": math.hypot(*parts)}
    has_nan = any(map(math.isnan, norms.values()))  # beside an infinity, hypot would hide it
    return {"grad_norm": math.nan if has_nan else math.hypot(*norms.values())}
