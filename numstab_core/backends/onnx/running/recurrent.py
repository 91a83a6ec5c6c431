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
# Positions among the operands. All of them but the sequence and its lengths have a row for each direction.
_SEQUENCE, _RECURRENT_WEIGHTS, _LENGTHS, _FIRST_STATE = 0, 2, 4, 5
_MOST_OPERANDS = 8

Compute = Callable[[Node, Sequence[Value]], list[Value]]


def _state_count(node: Node) -> int:
    """An LSTM has a cell state beside its hidden one."""
    return 2 if node.op == "LSTM" else 1


@lru_cache(maxsize=256)
def _one_step(node: Node, direction: int, directions: int) -> Node:
    """A node that takes one of this node's directions forward by one time step, from given states to the next."""
    proto = onnx.NodeProto(op_type=node.op)
    for attribute in node.proto.attribute:
        if attribute.name == "direction":
            continue
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name == "activations" or (isinstance(value, list) and not len(value) % directions):
            start = direction * len(value) // directions
            value = value[start : start + len(value) // directions]
        proto.attribute.append(onnx.helper.make_attribute(attribute.name, value))
    states = _state_count(node)
    before_lengths = (node.inputs + ("",) * _MOST_OPERANDS)[:_LENGTHS]
    after_states = node.inputs[_FIRST_STATE + states :]
    inputs = (*before_lengths, "", *["state"] * states, *after_states)
    return Node(node.name, node.op, proto, inputs=inputs, outputs=("", *["next"] * states))


def stepwise(node: Node, operands: Sequence[Value], format: Format, compute: Compute) -> list[Value]:
    """A recurrent node's results, with its states rounded after each time step. Within a step, all is fp32."""
    given: list[Value] = [*operands, *[None] * _MOST_OPERANDS]
    sequence, lengths = given[_SEQUENCE], given[_LENGTHS]
    directions, _, width = given[_RECURRENT_WEIGHTS].shape
    time_steps, batch_size = sequence.shape[:2]
    state_positions = slice(_FIRST_STATE, _FIRST_STATE + _state_count(node))
    is_reversed = node.attribute("direction") == b"reverse"

    outputs = np.zeros((time_steps, directions, batch_size, width), np.float32)
    final_states = []
    for direction in range(directions):
        step = _one_step(node, direction, directions)
        step_operands = [None if operand is None else operand[direction : direction + 1] for operand in given]
        step_operands[_LENGTHS] = None
        zeros = np.zeros((1, batch_size, width), np.float32)
        states = [zeros if state is None else state for state in step_operands[state_positions]]
        times = reversed(range(time_steps)) if direction or is_reversed else range(time_steps)
        for time in times:
            step_operands[_SEQUENCE] = sequence[time : time + 1]
            step_operands[state_positions] = states
            _, *next_states = compute(step, step_operands[: len(step.inputs)])
            is_live = np.array(True) if lengths is None else (time < lengths)[None, :, None]
            states = [
                np.where(is_live, round_to(new, format), old) for new, old in zip(next_states, states, strict=True)
            ]
            outputs[time, direction] = np.where(is_live, states[0], 0)[0]
        final_states.append(states)
    results = [outputs, *map(np.concatenate, zip(*final_states, strict=True))]
    return results[: len(node.outputs)]
