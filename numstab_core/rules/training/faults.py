"""The words for a step that was not finite, from the fault in its note."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from numstab_core.base.phrases import listed
from numstab_core.results.outputs.origins import NonFiniteOrigin
from numstab_core.results.training.curves import Fault
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import module_text
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.running.nan_causes import ORIGIN, FirstNonFinite

_PARTS = {"forward": "the forward pass", "loss": "the loss", "backward": "the backward pass"}


def fault_text(step: int, fault: Fault) -> str:
    return fault_words(step, fault).message


def fault_words(step: int, fault: Fault) -> FindingText:
    """Describe a step's fault: by its op if that is known, and else by its phase."""
    location = Location(str(fault["name"]), str(fault["module"]), step=step)
    if "origin" in fault:
        origin = msgspec.convert(fault["origin"], NonFiniteOrigin)
        cause = ORIGIN.choose(FirstNonFinite(origin, location))
        message = f"At step {step:,}, {_PARTS[fault['phase']]} is at fault. {cause.message}"
        return FindingText(message, cause.advice, location._replace(op=origin.site.op))
    if fault["phase"] == "loss":  # its module is only the last that was still sound
        location = Location(step=step)
    what, advice = _PHASES[fault["phase"]](fault, "NaN" if math.isnan(fault["value"]) else "infinite")
    return FindingText(f"At step {step:,}, {what}", advice, location)


@dataclass(frozen=True)
class DroppedBatch:
    """A batch whose output was not finite, and which the loop left out of its step."""

    step: int
    fault: Fault
    location: Location = Location()  # noqa: RUF009


DROPPED: RuleTable[DroppedBatch] = RuleTable()


@DROPPED.rule("dropped_batch", Severity.RISKY, when=lambda batch: True, basis="The guard only hides the fault.")
def dropped_batch(batch: DroppedBatch) -> FindingText:
    words = fault_words(batch.step, batch.fault)
    return words._replace(message=f"{words.message} The loop left that batch out, and may have left out later ones.")


def dropped_findings(notes: list[dict[str, Any]]) -> Iterator[Finding]:
    """Yield the finding for the first batch that the loop dropped, if it dropped any."""
    first = next((note for note in notes if "dropped" in note), None)
    if first:
        yield from DROPPED.findings(DroppedBatch(first["step"], first["dropped"]))


def _weights(fault: Fault, value: str) -> tuple[str, str]:
    return (
        f"{fault['name']} was already {value} when the recording began.",
        "Start from an earlier checkpoint.",
    )


def _optimizer(fault: Fault, value: str) -> tuple[str, str]:
    eps = fault.get("lost_eps")
    if not eps:
        return (
            f"{fault['name']} is {value} before the forward pass, though the last gradients were finite. The "
            "optimizer is at fault, or other code that writes to the weights.",
            "Lower the learning rate, and keep the weights and the optimizer's state in fp32.",
        )
    return (
        f"the optimizer is at fault: its last update, from finite gradients, left {fault['name']} {value}. Its eps, "
        f"{eps:g}, is zero in {fault['format']}, so it divides by zero wherever a second moment underflows.",
        "Train an fp32 master copy of the weights.",
    )


def _batch(fault: Fault, value: str) -> tuple[str, str]:
    return f"the batch is at fault: its {fault['name']} is {value} already.", "Check the data, and how it is prepared."


def _forward(fault: Fault, value: str) -> tuple[str, str]:
    return (
        f"the output of {module_text(fault['module'], 'the model')} is the first to be {value}.",
        "No loss scale can help: the forward pass is at fault. If this layer's input, weights or output were growing, "
        "keep it in a wider format, or slow the growth. If not, look at this step's batch.",
    )


def _loss(fault: Fault, value: str) -> tuple[str, str]:
    if fault.get("in_gradient"):
        what = "the loss is finite, but the gradient that it sends into the model is not."
    elif fault["module"]:
        what = f"the loss is {value}, though every layer's output, up to {module_text(fault['module'])}, is finite."
    else:
        what = f"the loss is {value}."
    suspects = f" In the loss, {listed(fault['suspects'])} can cause that." if fault.get("suspects") else ""
    return (
        what + suspects,
        "Compute the loss in fp32, and look for a logarithm or a root of zero, a division by zero, or labels that are "
        "missing or NaN.",
    )


def _backward(fault: Fault, value: str) -> tuple[str, str]:
    layer = module_text(fault["module"], "the model")
    return (
        f"the loss is finite, but the gradient is {value}, first in {layer} ({fault['name']}).",
        "In fp16, use a lower loss scale. Otherwise look at the ops after this layer for a square root, logarithm or "
        "division at zero, also in a branch that is not taken.",
    )


def _unknown(fault: Fault, value: str) -> tuple[str, str]:
    return f"the logged {fault['name']} is {value}.", "Record the run with ns.RecorderCallback to find the op."


# Each gives what happened and the advice, from the fault and "NaN" or "infinite".
_PHASES = {
    "weights": _weights,
    "optimizer": _optimizer,
    "batch": _batch,
    "forward": _forward,
    "loss": _loss,
    "backward": _backward,
    "unknown": _unknown,
}
