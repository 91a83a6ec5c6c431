"""Tells why a step was not finite: its weights, its batch, the forward pass, the loss or the backward pass."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.private import number_of
from numstab_core.engine import op_names
from numstab_core.results.origins import Cause, NonFiniteOrigin
from numstab_core.results.vocabulary import OpType
from numstab_core.training.recording.on_device import local
from numstab_core.training.recording.replay import ModelCall
from numstab_core.training.recording.watched_layers import Layers

Fault = dict[str, Any]  # as a step's note has it

_CAN_FAIL = re.compile(
    "Log(?!Softmax|Sigmoid)|Div|Reciprocal|Sqrt|Rsqrt|Pow|Exp(?!and)|Norm|Acos|Asin|Atanh|Loss|Entropy"
)


@dataclass(frozen=True)
class Diagnosis:
    fault: Fault | None  # None if the model's own passes are sound, or could not be run again
    call: ModelCall | None  # that shows it


def diagnose(calls: Sequence[ModelCall], side_calls: Sequence[ModelCall] = ()) -> Diagnosis:
    """While the weights are still those of the step. `side_calls` built no graph, as a teacher's do not."""
    found = _in_forward(calls)
    if not (found and found.fault and found.fault["phase"] != "batch"):
        found = _in_forward(side_calls) or found
    if found:
        return found
    for call in calls:
        if origin := call.origin(backward=True):
            return Diagnosis(_at("backward", origin), call)
    return Diagnosis(None, calls[-1] if calls else None)


def _in_forward(calls: Sequence[ModelCall]) -> Diagnosis | None:
    for call in calls:
        if (origin := call.origin(backward=False)) and origin.cause is not Cause.FILLED:
            if origin.cause is Cause.GIVEN and (spoilt := call.spoilt_input()):
                return Diagnosis({"phase": "batch", "name": spoilt[0], "module": "", "value": spoilt[1]}, call)
            is_loss = op_names.op_type(origin.site.op, "") is OpType.LOSS or "loss" in origin.site.module.lower()
            return Diagnosis(_at("loss" if is_loss else "forward", origin), call)
    return None


def _at(phase: str, origin: NonFiniteOrigin) -> Fault:
    suffix = ".output.grad" if phase == "backward" else ".output"
    name = f"{origin.site.module}{suffix}".lstrip(".")
    return {
        "phase": phase,
        "name": name,
        "module": origin.site.module,
        "value": math.nan,
        "origin": msgspec.to_builtins(origin),
    }


def spoilt_weight(layers: Layers, optimizers: Sequence[Optimizer], has_stepped: bool) -> Fault | None:
    for place, weight in layers.parameters:
        if (values := local(weight)).numel() and weight.requires_grad and not values.isfinite().all():
            value = math.nan if values.isnan().any() else math.inf
            groups = (group for each in optimizers for group in each.param_groups)
            eps = next((group.get("eps") for group in groups if any(p is weight for p in group["params"])), None)
            is_lost = isinstance(eps, float) and not torch.tensor(eps, dtype=weight.dtype)
            facts = {"format": format_of_dtype(weight.dtype).name, "lost_eps": eps if is_lost else None}
            phase = "optimizer" if has_stepped else "weights"
            return {"phase": phase, "name": place.name, "module": place.module, "value": value} | facts
    return None


def ops_of_loss(loss: Tensor, first_node: int) -> list[str]:
    """Those that can fail, among the ops after the model. Only autograd's graph is left of them, without values."""
    nodes, found = [loss.grad_fn], []
    for node in nodes:
        if (
            node is not None
            and hasattr(node, "next_functions")
            and not hasattr(node, "variable")
            and number_of(node) >= first_node
        ):
            nodes += (source for source, _ in node.next_functions if source not in nodes)
            if _CAN_FAIL.search(name := node.name().partition("Backward")[0]):
                found.append(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return list(dict.fromkeys(reversed(found)))
