"""Tells why a step was not finite: its weights, its batch, the forward pass, the loss or the backward pass."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.graphs import nodes_from
from numstab_core.backends.torch.private import number_of
from numstab_core.engine.ops import op_names
from numstab_core.results.outputs.origins import Cause, NonFiniteOrigin
from numstab_core.results.training.curves import Fault
from numstab_core.results.vocabulary import OpType
from numstab_core.training.recording.failures.replay import ModelCall, ReplayError
from numstab_core.training.recording.measuring.on_device import local_values
from numstab_core.training.recording.watched_layers import WatchedLayers

_LOG = logging.getLogger("numstab")

# The names of autograd's nodes that can turn finite values into NaN or infinity.
_CAN_FAIL = re.compile(
    "Log(?!Softmax|Sigmoid)|Div|Reciprocal|Sqrt|Rsqrt|Pow|Exp(?!and)|Norm|Acos|Asin|Atanh|Loss|Entropy"
)


@dataclass(frozen=True)
class Diagnosis:
    """What running a failing step again has shown."""

    fault: Fault | None  # None if the model's own passes are sound, or could not be run again
    call: ModelCall | None  # the one that shows the fault, or else the last; `save_failure` saves it


def diagnose(calls: Sequence[ModelCall], side_calls: Sequence[ModelCall] = ()) -> Diagnosis:
    """Run a step's calls again to find the op at fault. Call it while the weights are still those of the step.

    `side_calls` built no graph, as a teacher's do not. A call that cannot be run again is passed over, since that must
    not stop the training, and the first such failure is logged.
    """
    errors: list[ReplayError] = []
    diagnosis = _in_forward(calls, errors)
    # A batch that was not finite may have been made by a side call.
    if diagnosis is None or (diagnosis.fault and diagnosis.fault["phase"] == "batch"):
        diagnosis = _in_forward(side_calls, errors) or diagnosis
    if diagnosis is None:
        diagnosis = _in_backward(calls, errors)
    if errors:
        _LOG.warning("numstab could not run the step again to find the op at fault (%s). Training goes on.", errors[0])
    return diagnosis or Diagnosis(fault=None, call=calls[-1] if calls else None)


def _origins(
    calls: Sequence[ModelCall], errors: list[ReplayError], backward: bool
) -> Iterator[tuple[ModelCall, NonFiniteOrigin]]:
    """Yield each call whose fault comes back, with its origin. Those that cannot be run add to `errors`."""
    for call in calls:
        try:
            origin = call.origin(backward)
        except ReplayError as error:
            errors.append(error)
            continue
        if origin:
            yield call, origin


def _in_backward(calls: Sequence[ModelCall], errors: list[ReplayError]) -> Diagnosis | None:
    for call, origin in _origins(calls, errors, backward=True):
        return Diagnosis(_fault_at("backward", origin), call)
    return None


def _in_forward(calls: Sequence[ModelCall], errors: list[ReplayError]) -> Diagnosis | None:
    for call, origin in _origins(calls, errors, backward=False):
        bad_input = call.non_finite_input() if origin.cause is Cause.GIVEN else None
        if bad_input:
            name, value = bad_input
            return Diagnosis({"phase": "batch", "name": name, "module": "", "value": value}, call)
        is_loss = op_names.op_type(origin.site.op, "") is OpType.LOSS or "loss" in origin.site.module.lower()
        return Diagnosis(_fault_at("loss" if is_loss else "forward", origin), call)
    return None


def _fault_at(phase: str, origin: NonFiniteOrigin) -> Fault:
    """Describe an op's failure as a step's note holds it."""
    suffix = ".output.grad" if phase == "backward" else ".output"
    name = f"{origin.site.module}{suffix}".lstrip(".")
    return {
        "phase": phase,
        "name": name,
        "module": origin.site.module,
        "value": math.nan,
        "origin": msgspec.to_builtins(origin),
    }


def non_finite_weight(layers: WatchedLayers, optimizers: Sequence[Optimizer], has_stepped: bool) -> Fault | None:
    """Return the fault of the first trained weight that is not finite. After any step, the optimizer is to blame."""
    for watched, weight in layers.parameters:
        values = local_values(weight)
        if not weight.requires_grad or not values.numel() or values.isfinite().all():
            continue
        eps = _eps_of(weight, optimizers)
        eps_is_lost = isinstance(eps, float) and bool(torch.tensor(eps, dtype=weight.dtype) == 0)
        return {
            "phase": "optimizer" if has_stepped else "weights",
            "name": watched.name,
            "module": watched.module,
            "value": math.nan if values.isnan().any() else math.inf,
            "format": format_of_dtype(weight.dtype).name,
            "lost_eps": eps if eps_is_lost else None,
        }
    return None


def _eps_of(weight: Tensor, optimizers: Sequence[Optimizer]) -> Any:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if any(parameter is weight for parameter in group["params"]):
                return group.get("eps")
    return None


def ops_of_loss(loss: Tensor, first_node: int) -> list[str]:
    """Name the ops between the model and the loss that can give NaN or infinity, in the order in which they ran.

    Only autograd's graph is left of them, without values. `first_node` is its first number after the model's call.
    """
    names = []
    for node in nodes_from([loss.grad_fn], lambda node: hasattr(node, "variable") or number_of(node) < first_node):
        name = node.name().partition("Backward")[0]
        if _CAN_FAIL.search(name):
            names.append(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())  # NllLoss becomes nll_loss
    return list(dict.fromkeys(reversed(names)))
