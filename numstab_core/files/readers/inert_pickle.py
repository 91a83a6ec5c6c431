"""Reads a pickle as a description of what it would build, without building it.

Nothing is imported or called, and nothing from the file is hashed, so no file can run code, and an
object of an unknown class is as easy to look into as a dict.
"""

import mmap
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, cast

from numstab_core.base.damaged import DamagedError
from numstab_core.files import limits


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """An object that the pickle would make by calling `name(*args)` and then filling in."""

    name: str  # such as "collections.OrderedDict"
    args: Any = ()
    state: Any = None
    pairs: list[Any] = field(default_factory=list)  # keys and values, alternating
    items: list[Any] = field(default_factory=list)


PERSISTENT = "persistent id"  # the name of a Node that refers to data outside the pickle

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_DICT": "dict", "EMPTY_LIST": "list", "EMPTY_SET": "set"}
_IGNORED = {"PROTO", "FRAME", "READONLY_BUFFER"}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if any(word in opcode.name for word in ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTE"))
    and not opcode.name.endswith(("PUT", "GET"))
}


def load(stream: IO[bytes] | mmap.mmap) -> Any:
    """The pickle that starts at the stream's position, as Nodes, tuples, strings, bytes and numbers."""
    machine, start = _Machine(), stream.tell()
    try:
        for opcode, argument, position in pickletools.genops(cast(IO[bytes], stream)):
            if position and position - start > limits.HEADER_BYTES:
                raise DamagedError(f"its pickle is longer than the limit of {limits.HEADER_BYTES:,} bytes")
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, IndexError, KeyError, AttributeError, TypeError, OverflowError) as error:
        raise DamagedError(f"its pickle breaks off at byte {stream.tell():,}") from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def since_mark(self) -> list[Any]:
        marked, self.stack = self.stack, self.outer.pop()
        return marked

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def step(self, code: str, argument: Any) -> None:
        if code in _LITERALS:
            self.stack.append(argument)
        elif code.endswith("PUT") or code == "MEMOIZE":
            self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
        elif code.endswith("GET"):
            self.stack.append(self.memo[argument])
        elif code == "MARK":
            self.outer.append(self.stack)
            self.stack = []
        elif code in ("SETITEM", "SETITEMS"):
            pairs = self.take(2) if code == "SETITEM" else self.since_mark()
            self.stack[-1].pairs += pairs
        elif code in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self.take(1) if code == "APPEND" else self.since_mark()
            self.stack[-1].items += items
        elif code == "BUILD":
            state = self.stack.pop()
            self.stack[-1].state = state
        elif code in ("POP", "POP_MARK"):
            self.take(1) if code == "POP" and self.stack else self.since_mark()
        elif code not in _IGNORED and code != "STOP":
            value = self.make(code, argument)
            self.stack.append(value)

    def make(self, code: str, argument: Any) -> Any:
        match code:
            case "TUPLE" | "FROZENSET":
                return tuple(self.since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.take(int(code[-1])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *_ = self.take(3 if code == "NEWOBJ_EX" else 2)
                # Legacy files refer to a module's class by a persistent id.
                return Node("object" if callee.name == PERSISTENT else callee.name, args)
            case "GLOBAL":
                return Node(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Node(".".join(self.take(2)))
            case "BINPERSID":
                return Node(PERSISTENT, self.stack.pop())
            case "LIST":
                return Node("list", items=self.since_mark())
            case "DICT":
                return Node("dict", pairs=self.since_mark())
            case "INST" | "OBJ":
                return Node("object", tuple(self.since_mark()))
            case "DUP":
                return self.stack[-1]
            case _:
                return _CONSTANTS[code] if code in _CONSTANTS else Node(_EMPTY.get(code, "object"))
