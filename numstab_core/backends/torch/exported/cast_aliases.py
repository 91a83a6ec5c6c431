"""Tells the uses of a cast's result from those of its operand, which an export in fp32 merges.

There `x.float()` returns `x` itself, so the graph records every later use of `x` as a use of the cast. In 16 bits that
would keep values wide that the original has narrow, and hide their overflows. The source lines tell which is meant.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto

import torch

from numstab_core.backends.torch.exported.nodes import Node, Value, values_in

_ASSIGNMENT = re.compile(r"([\w.]+)\s*=\s*([\w.]*?)(?:\.\w+\(|\W)")  # gives y and x for `y = x.float()`


class _Use(Enum):
    RESULT = auto()
    OPERAND = auto()
    EITHER = auto()


def separate_uses(nodes: list[Node], casts: list[Node]) -> list[Node]:
    """Gives each of these casts' operands its own uses back. Returns the nodes at which a fault could stay hidden."""
    positions = {node: position for position, node in enumerate(nodes)}
    makers = {name: node for node in nodes for name in node.results}
    users = defaultdict(set)
    for node in nodes:
        for name in values_in(list(node.arguments.values())):
            users[name].add(node)
    unknown = []
    for cast in reversed(casts):  # a later cast of the same tensor has taken over the uses of an earlier one
        operand, result = cast.arguments["self"], Value(cast.results[0])
        its_users = sorted(users[result.name], key=positions.__getitem__)
        reading = _SourceReading(cast, nodes[positions[cast] + 1 :], makers.get(operand.name))
        widens = cast.arguments.get("dtype") is torch.float32
        for user, use in zip(its_users, list(reading.uses(its_users)), strict=True):
            if user.name == "type_as" and user.arguments["other"] == result and not reading.is_type_of_result(user):
                user.arguments["other"] = operand
                users[operand.name].add(user)
                if user.arguments["self"] != result:
                    continue
            # Beside a wide operand, a narrow one is widened anyway. So taking it as narrow is exact, or else strict.
            if use is _Use.OPERAND or (use is _Use.EITHER and widens and _combines_tensors(user)):
                user.redirect(result, operand)
                users[operand.name].add(user)
            elif use is _Use.EITHER and widens:
                unknown.append(user)
    return unknown


def _combines_tensors(node: Node) -> bool:
    is_pointwise = node.op is not None and torch.Tag.pointwise in node.op.tags
    return is_pointwise and len(set(values_in(list(node.arguments.values())))) > 1


def _mentions(code: str, variable: str) -> bool:
    """Whether a line reads the variable."""
    read_part = re.sub(r"^[\w., ]+=(?!=)", "", code)
    return bool(variable and re.search(rf"(?<![\w.]){re.escape(variable)}\b(?!\.(dtype|device|shape))", read_part))


class _SourceReading:
    """What the lines of the module that makes a cast say about the uses of its result."""

    def __init__(self, cast: Node, later_nodes: list[Node], maker_of_operand: Node | None) -> None:
        self._cast = cast
        self._later_nodes = later_nodes
        self._has_own_operand = maker_of_operand is not None and self._is_in_call(maker_of_operand)
        ends_its_line = not later_nodes or not self._is_on_line(later_nodes[0])
        assignment = _ASSIGNMENT.match(cast.code) if ends_its_line and cast.is_on_its_line else None
        # The variables that hold the result and the operand, if the line assigns the result to one.
        self._result, self._operand = assignment.groups() if assignment else ("", "")

    def uses(self, users: list[Node]) -> Iterator[_Use]:
        """What each of the nodes that read the result reads in the source."""
        first: Node | None = None  # that is known to read the result
        for user in users:
            use = self._use(user, first)
            if first is None and use is not _Use.OPERAND:  # a cast is made to be used
                first, use = user, _Use.RESULT
            yield use

    def is_type_of_result(self, user: Node) -> bool:
        return bool(self._result) and f"type_as({self._result})" in user.code and self._is_still_assigned(user)

    def _use(self, user: Node, first: Node | None) -> _Use:
        if not self._is_in_call(user):
            if first is None or not self._is_in_call(first):  # the module returns the result
                return _Use.RESULT if self._has_own_operand or self._is_with(user, first) else _Use.EITHER
            if self._has_own_operand and self._result:
                return _Use.RESULT if self._result == self._operand else _Use.EITHER
            return _Use.OPERAND
        if self._result:
            return self._use_by_name(user)
        if first is None or self._is_with(user, first):
            return _Use.RESULT
        # A line with a list of variables, or one in a helper function, may have assigned it after all.
        may_be_assigned = not self._cast.is_on_its_line and not self._is_on_line(first)
        may_be_assigned |= bool(re.match(r"\w+\s*,[\w, ]*=", self._cast.code)) and not self._is_on_line(first)
        return _Use.EITHER if self._is_on_line(user) or may_be_assigned else _Use.OPERAND

    def _use_by_name(self, user: Node) -> _Use:
        if not self._is_still_assigned(user):
            return _Use.OPERAND
        code = self._code_at(user)
        names_operand = self._operand != self._result and _mentions(code, self._operand)
        if _mentions(code, self._result) == names_operand:
            return _Use.EITHER
        return _Use.OPERAND if names_operand else _Use.RESULT

    def _is_still_assigned(self, user: Node) -> bool:
        """Whether the variable still holds the result when this node runs."""
        assigning = re.compile(rf"{re.escape(self._result)}\s*=(?!=)")
        lines_between = {self._code_at(node) for node in self._later_nodes[: self._later_nodes.index(user)]}
        return not any(map(assigning.match, lines_between - {self._code_at(user)}))

    def _is_with(self, user: Node, first: Node | None) -> bool:
        """Whether both are in one call of another module, which was then given the result."""
        if first is None:
            return False
        depth = len(self._cast.scopes)
        return len(first.scopes) > depth and user.scopes[: depth + 1] == first.scopes[: depth + 1]

    def _is_in_call(self, node: Node) -> bool:
        return node.scopes[: len(self._cast.scopes)] == self._cast.scopes

    def _is_on_line(self, node: Node) -> bool:
        return self._is_in_call(node) and node.frames[: len(self._cast.frames)] == self._cast.frames

    def _code_at(self, node: Node) -> str:
        """The line of the casting module at which this node runs."""
        depth = len(self._cast.frames) - 1
        return node.frames[depth].code if 0 <= depth < len(node.frames) else ""
