"""Runs an LSTM, a GRU or an RNN step by step, since a GPU holds the state between steps in the node's own type."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.library import onnx
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.numerics.formats import Format
from numstab_core.numerics.rounding import round_to

RECURRENT = ("LSTM", "GRU", "RNN")
# The places of two operands. All others but the first have a row for each direction.
_LENGTHS, _STATES = 4, 5

Compute = Callable[[Node, Sequence[Value]], list[Value]]


@lru_cache(maxsize=256)
def _one_step(node: Node, direction: int, directions: int) -> Node:
    """Forward, from a given state to the next."""
    proto, states = onnx.NodeProto(op_type=node.op), 1 + (node.op == "LSTM")
    for attribute in (each for each in node.proto.attribute if each.name != "direction"):
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name == "activations" or (isinstance(value, list) and not len(value) % directions):
            value = value[direction * len(value) // directions :][: len(value) // directions]
        proto.attribute.append(onnx.helper.make_attribute(attribute.name, value))
    given = [*node.inputs, *[""] * 8]
    inputs = (*given[:_LENGTHS], "", *["state"] * states, *node.inputs[_STATES + states :])
    return Node(node.name, node.op, proto, inputs, ("", *["next"] * states))


def stepwise(node: Node, operands: Sequence[Value], format: Format, compute: Compute) -> list[Value]:
    """The node's results. Within a step, the gates stay in fp32."""
    given: list[Value] = [*operands, *[None] * 8]
    x, _, recurrence, _, lengths, *_ = given
    (directions, _, width), count = recurrence.shape, 1 + (node.op == "LSTM")
    is_reversed = any(each.name == "direction" and each.s == b"reverse" for each in node.proto.attribute)
    outputs, last = np.zeros((len(x), directions, x.shape[1], width), np.float32), []
    for direction in range(directions):
        step = _one_step(node, direction, directions)
        own = [
            None if each is None or at == _LENGTHS else each[direction : direction + 1] for at, each in enumerate(given)
        ]
        states = [
            np.zeros((1, x.shape[1], width), np.float32) if each is None else each for each in own[_STATES:][:count]
        ]
        for time in reversed(range(len(x))) if direction or is_reversed else range(len(x)):
            own[0], own[_STATES : _STATES + count] = x[time : time + 1], states
            found = [round_to(each, format) for each in compute(step, own[: len(step.inputs)])[1:]]
            is_live = np.array(True) if lengths is None else (time < lengths)[None, :, None]
            states = [np.where(is_live, new, old) for new, old in zip(found, states, strict=True)]
            outputs[time, direction] = np.where(is_live, states[0], 0)[0]
        last.append(states)
    return [outputs, *map(np.concatenate, zip(*last, strict=True))][: len(node.outputs)]
