"""Reads a pickle as a description of what it would build, without building it.

Nothing is imported or called, and nothing from the file is hashed, so no file can run code, and an
object of an unknown class is as easy to look into as a dict.
"""

import io
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.storage.mapped import FileRegion, part_of, size_of


@dataclass(eq=False, repr=False, slots=True)
class PickledObject:
    """An object that the pickle would make by calling `name(*args)` and then filling in."""

    name: str  # such as "collections.OrderedDict"
    args: Any = ()
    state: Any = None
    pairs: list[Any] = field(default_factory=list)  # keys and values, alternating
    items: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Pickle:
    """One pickle as `load` describes it, and the position at which it ends."""

    root: Any  # made of PickledObjects, tuples, strings, numbers, and bytes, which stay in their file
    references: list[PickledObject]  # to data outside it
    end: int


PERSISTENT = "persistent id"  # the name of a PickledObject that refers to data outside the pickle
_JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"  # raw values follow it, in the midst of the pickle

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_DICT": "dict", "EMPTY_LIST": "list", "EMPTY_SET": "set"}
_IGNORED = {"PROTO", "FRAME", "READONLY_BUFFER"}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if any(word in opcode.name for word in ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTE"))
    and not opcode.name.endswith(("PUT", "GET"))
}
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_BYTES = {"BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}  # each with the width of the length that comes first
_LONG = _BYTES | {"BINUNICODE": 4, "BINUNICODE8": 8, "BINSTRING": 4, "LONG4": 4}


def load(data: FileRegion | bytes, start: int = 0) -> Pickle:
    """The pickle that begins at `start`. The bytes of its arrays are stepped over, and no limit counts them."""
    source = data.path.name if isinstance(data, FileRegion) else "A storage"
    stream = data.stream() if isinstance(data, FileRegion) else io.BytesIO(data)
    machine = _StackMachine(source)
    stream.seek(start)
    last = start + limits.HEADER_BYTES
    try:
        argument: Any
        while True:
            opcode = _OPCODES[stream.read(1)]
            if opcode.name == "STOP":
                break
            length = _length_ahead(stream, _LONG[opcode.name]) if opcode.name in _LONG else 0
            if opcode.name in _BYTES:
                argument = part_of(data, stream.seek(_BYTES[opcode.name], io.SEEK_CUR), length)
                stream.seek(length, io.SEEK_CUR)
                last += length
            elif length > size_of(data):
                raise DamagedError(f"its pickle breaks off at byte {stream.tell():,}")
            elif stream.tell() + length > last:
                raise NumstabError(
                    f"{source} has a pickle that is longer than the limit of {limits.HEADER_BYTES:,} bytes. "
                    "Save large arrays as tensors, or with protocol 4."
                )
            else:
                argument = opcode.arg.reader(stream) if opcode.arg else None
            machine.step(opcode.name, argument)
        return Pickle(machine.stack.pop(), machine.references, stream.tell())
    except NumstabError:
        raise
    except (ValueError, IndexError, KeyError, AttributeError, TypeError, OverflowError) as error:
        raise DamagedError(f"its pickle breaks off at byte {stream.tell():,}") from error


def _length_ahead(stream: IO[bytes], width: int) -> int:
    digits = stream.read(width)
    stream.seek(-len(digits), io.SEEK_CUR)
    return int.from_bytes(digits, "little")


def short_name(value: Any) -> str:
    """A PickledObject's name without its module, and nothing for any other value."""
    return value.name.rpartition(".")[2] if isinstance(value, PickledObject) else ""


def bytes_in(value: Any) -> FileRegion | bytes | None:
    """The bytes that a pickled value stands for, if any.

    Python 2 and protocol 2 have no type for bytes, and spell them as text.
    """
    if isinstance(value, PickledObject) and value.name == "_codecs.encode":
        value = value.args[0]
    if isinstance(value, str):
        return value.encode("latin-1")
    return value if isinstance(value, FileRegion | bytes) else None


class _StackMachine:
    """Carries out a pickle's opcodes as Python's unpickler would, but makes a PickledObject in place of each call."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.references: list[PickledObject] = []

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
        elif code == "POP" and self.stack:
            self.stack.pop()
        elif code in ("POP", "POP_MARK"):
            self.since_mark()
        elif code not in _IGNORED:
            value = self.make(code, argument)
            self.stack.append(value)

    def make(self, code: str, argument: Any) -> Any:
        """Make the value that an opcode pushes, from its argument and what it takes from the stack."""
        match code:
            case "TUPLE" | "FROZENSET":
                return tuple(self.since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.take(int(code[-1])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                callee, args, *_ = self.take(3 if code == "NEWOBJ_EX" else 2)
                if callee.name == _JOBLIB_ARRAY:
                    raise NumstabError(f"{self.source} was written by joblib. Save its arrays with `np.savez`.")
                # Legacy files refer to a module's class by a persistent id.
                return PickledObject("object" if callee.name == PERSISTENT else callee.name, args)
            case "GLOBAL":
                return PickledObject(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return PickledObject(".".join(self.take(2)))
            case "BINPERSID":
                self.references.append(PickledObject(PERSISTENT, self.stack.pop()))
                return self.references[-1]
            case "LIST":
                return PickledObject("list", items=self.since_mark())
            case "DICT":
                return PickledObject("dict", pairs=self.since_mark())
            case "INST" | "OBJ":
                return PickledObject("object", tuple(self.since_mark()))
            case "DUP":
                return self.stack[-1]
            case _:
                return _CONSTANTS[code] if code in _CONSTANTS else PickledObject(_EMPTY.get(code, "object"))
