"""Finds the call in a recorded source line that made a node. A line may be only the first of its statement."""

import re
from collections.abc import Iterable

from numstab_core.backends.torch.exported.nodes import Node

NAMES_FLOAT32 = re.compile(r"\bfloat32\b|\btorch\.float\b|\bFloatTensor\b")


def arguments_text(node: Node, nodes: Iterable[Node]) -> str:
    """The arguments of the node's call in their brackets, as far as its line has them. Empty if it cannot be told."""
    calls = _calls_of(node.function, node.code)
    place = node.frames, node.scopes, node.function
    # `torch.tensor` makes two nodes.
    alike = [
        other for other in nodes if (other.frames, other.scopes, other.function) == place and other.name == node.name
    ]
    if len(calls) == len(alike):
        return calls[alike.index(node)]
    # The line runs in a loop, or calls a helper that makes such calls too. To take one for float32 could hide a fault.
    return calls[-1] if calls and (node is alike[-1] or not NAMES_FLOAT32.search(node.code)) else ""


def _calls_of(function: str, code: str) -> list[str]:
    """The arguments of each call of a function in a line, in the order in which the calls run."""
    starts = [match.end() - 1 for match in re.finditer(rf"\b{re.escape(function)}\(", code)] if function else []
    return [code[start:end] for end, start in sorted((_end_of_brackets(code, start), start) for start in starts)]


def _end_of_brackets(code: str, start: int) -> int:
    depth = 0
    for position in range(start, len(code)):
        depth += {"(": 1, ")": -1}.get(code[position], 0)
        if not depth:
            return position + 1
    return len(code)
