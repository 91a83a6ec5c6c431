"""Holds one run of a graph from a file to its limits on time and memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from numstab_core.backends.torch.devices import free_bytes
from numstab_core.backends.torch.exported.known_ops import SIZED_BY_VALUES
from numstab_core.backends.torch.exported.nodes import Node
from numstab_core.backends.torch.private import DispatchMode, takes_keyword, unwatched
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import duration_text, size_text
from numstab_core.engine.ops import op_names
from numstab_core.files import limits

_MOST_PIECES = 100_000  # that one op may cut a tensor into. Each takes memory, though it holds no values.
_SMALL_BYTES = 1 << 14  # a result up to this size is not worth adding up what is held
# A kernel cannot be stopped, so one that would overrun even at these speeds is never started.
_FASTEST_FLOPS = {"cpu": 1e12, "cuda": 1e15}


class _Layout(NamedTuple):
    """A tensor, as far as the cost of an op depends on it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Cost(NamedTuple):
    bytes: int
    flops: int = 0


@dataclass
class RunLimits:
    """What is left of one run's time and memory. The modules of a run find it by `limited`."""

    label: str
    device: torch.device
    seconds_allowed: float
    bytes_allowed: int
    seconds_spent: float = 0.0
    held: list[Mapping[str, Any]] = field(default_factory=list)  # the values of each call that has not yet ended

    def admit(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Raises NumstabError if the node would take the run past a limit."""
        with unwatched():
            cost = _cost_of(node, args, kwargs)
            is_too_large = cost.bytes > _SMALL_BYTES and cost.bytes + self._bytes_held() > self.bytes_allowed
        if is_too_large:
            raise NumstabError(
                f"{self.label} needs more than {size_text(self.bytes_allowed)} at {_place_of(node)}, which is the "
                "limit for one run of a graph. Give smaller inputs."
            )
        self._check_time(node, cost.flops / _FASTEST_FLOPS[self.device.type])

    def spend(self, node: Node, seconds: float) -> None:
        self.seconds_spent += seconds
        self._check_time(node, 0.0)

    def _check_time(self, node: Node, further_seconds: float) -> None:
        if self.seconds_spent + further_seconds > self.seconds_allowed:
            raise NumstabError(
                f"{self.label} takes longer than {duration_text(self.seconds_allowed)} at {_place_of(node)}, which is "
                "the limit for one run of this graph. Give smaller inputs."
            )

    def _bytes_held(self) -> int:
        tensors = (value for values in self.held for value in values.values() if type(value) is Tensor)
        return sum({storage.data_ptr(): storage.nbytes() for storage in map(Tensor.untyped_storage, tensors)}.values())


_CURRENT: ContextVar[RunLimits | None] = ContextVar("run_limits", default=None)


@contextmanager
def limited(label: str, weight_bytes: int, device: torch.device) -> Iterator[RunLimits]:
    """The limits of the run that is under way, or else those of a new one that lasts as long as this context."""
    run = _CURRENT.get() or RunLimits(
        label=label,
        device=device,
        seconds_allowed=limits.GRAPH_SECONDS * (1 + weight_bytes / 1e9),
        bytes_allowed=int(limits.GRAPH_MEMORY_SHARE * free_bytes(device)),
    )
    token = _CURRENT.set(run)
    try:
        yield run
    finally:
        _CURRENT.reset(token)


def _place_of(node: Node) -> str:
    return f"{node.name} ({node.line})" if node.line else node.name


def _cost_of(node: Node, args: list[Any], kwargs: dict[str, Any]) -> _Cost:
    """What the node will take, found by running it on tensors that have shapes and no values."""
    if node.name == "one_hot":
        classes = max([int(args[0].max()) + 1 if args[0].numel() else 0, *args[1:], *kwargs.values()])
        return _Cost(8 * args[0].numel() * classes)
    if node.name == "repeat_interleave" and node.target.endswith("Tensor"):
        repeated, repeats = args[0], args[min(1, len(args) - 1)]
        return _Cost(8 * repeated.numel() * int(repeats.max()) if repeats.numel() else 0)
    if node.name in ("unbind", "split", "chunk", "tensor_split") and _piece_count(node, args) > _MOST_PIECES:
        raise RuntimeError(f"{node.name} would make more than {_MOST_PIECES:,} tensors")
    if node.name in ("index", "index_put"):  # a mask stands for the indices of its true values
        indices = [
            part
            for index in args[1]
            for part in (index.nonzero().unbind(1) if _is_mask(index) and _is_stored(index) else [index])
        ]
        args = [args[0], indices, *args[2:]]
    elif node.name in SIZED_BY_VALUES:
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors_in(args)))
        return _Cost(8 * shape.numel() * max(len(shape), 3))
    cost = _forecast(node.op, node.name in op_names.MATMUL_LIKE, _described(args), _described(list(kwargs.items())))
    if isinstance(cost, Exception):
        raise RuntimeError(f"{node.name} cannot take its arguments: {one_line(cost)}")
    return cost


def _piece_count(node: Node, args: list[Any]) -> int:
    """At most how many pieces an op cuts its operand into."""
    if node.name == "unbind":
        return int(args[0].shape[args[1] if len(args) > 1 else 0])
    if not isinstance(args[1], int):  # a list, which is no longer than the file
        return args[1].numel() if isinstance(args[1], Tensor) else len(args[1])
    if node.name == "split":
        return int(args[0].shape[args[2] if len(args) > 2 else 0] // max(args[1], 1))
    return args[1]


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _is_stored(tensor: Tensor) -> bool:
    """Whether the tensor has no more elements than its memory holds, as an expanded one may have."""
    return tensor.numel() <= max(tensor.untyped_storage().nbytes(), limits.HEADER_BYTES)


def _described(value: Any) -> Any:
    """The arguments as a key for the cache. All floats count as float32, so that no type is refused here."""
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, Tensor):
        return _Layout(tuple(value.shape), value.stride(), _described(value.dtype))
    if isinstance(value, torch.dtype):
        return torch.float32 if value.is_floating_point else value
    return torch.device("meta") if isinstance(value, torch.device) else value


def _without_values(value: Any) -> Any:
    if isinstance(value, _Layout):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return list(map(_without_values, value)) if isinstance(value, tuple) else value


class _Allocations(DispatchMode):
    """Finds the largest tensor that an op makes, also on the way to its result."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(tensor.nbytes for tensor in tensors_in(result))])
        return result


@lru_cache(maxsize=4096)
def _forecast(op: Any, is_product: bool, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> _Cost | Exception:
    options = dict(_without_values(kwargs))
    if takes_keyword(op, "device"):  # or a factory would really allocate
        options["device"] = torch.device("meta")
    counter = FlopCounterMode(display=False)
    try:
        with torch.no_grad(), counter if is_product else nullcontext(), _Allocations() as allocations:
            op(*_without_values(args), **options)
    except Exception as error:  # torch raises errors of many kinds for shapes that do not fit
        return error
    return _Cost(allocations.largest, counter.get_total_flops())
