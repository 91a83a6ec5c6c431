"""A model's repeated blocks, and what it takes to run one call of a block again, or to pass over it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from numstab_core.backends.torch.interception.intercept import Position
from numstab_core.backends.torch.private import number_of
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.backends.torch.weights.lazy_tensors import offset_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.ops.op_records import OpKey


class NotRepeatableError(Exception):
    """A block gave other values when it was run again, so the reference has to be kept whole."""


@dataclass(eq=False)
class ReferenceValue:
    """An op's result, or a tensor that autograd saved."""

    value: Tensor | None  # None while its block is not in memory
    shape: tuple[int, ...]
    block: "BlockCall | None"
    edge: GradientEdge | None = None
    gradient: Tensor | None = None  # None if no differentiable path leads to the output
    constants: tuple[float, ...] = ()  # the op's
    window: "Window | None" = None  # if `edge` and `gradient` are those of a tensor that it is a view of


@dataclass(frozen=True)
class Window:
    """Where a view lies in its base. A write to either sends the gradients of both through the base."""

    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def onto(base: Tensor, view: Tensor) -> "Window":
        return Window(base.stride(), view.shape, view.stride(), offset_of(view) - offset_of(base))

    def part_of(self, gradient: Tensor) -> Tensor:
        """The view's part of the base's gradient."""
        if gradient.stride() != self.base_strides:
            gradient = gradient.new_empty_strided(gradient.shape, self.base_strides).copy_(gradient)
        return gradient.as_strided(self.shape, self.strides, offset_of(gradient) + self.offset)


@dataclass(frozen=True)
class Boundary:
    """The state of a run on one side of a block."""

    values: Batch  # the block's arguments, or its result as the one argument
    position: Position
    random_state: Tensor


@dataclass(eq=False)
class BlockCall:
    """One call of a repeated block in the reference."""

    before: Boundary
    first_node: int  # autograd's nodes from this number on, up to `end_node`, were made inside it
    end_node: int = 0
    after: Boundary | None = None
    kept: list[ReferenceValue] = field(default_factory=list)  # in the order in which they were made
    keys: set[OpKey] = field(default_factory=set)
    returned: set[tuple[Node, int]] = field(default_factory=set)  # the result's places in autograd's graph
    writes_to_inputs: bool = False
    can_be_skipped: bool = False  # its result is all that it changes
    dropped: bool = False  # its values are made again whenever they are needed
    # What the rest of the model sends back to each value that leaves it.
    arriving: dict[tuple[Node, int], Tensor] = field(default_factory=dict)

    def release(self) -> None:
        """Frees the memory of its values and gradients."""
        for kept in self.kept:
            kept.value = kept.gradient = None


@contextmanager
def around_blocks(model: nn.Module, around: Callable[[Callable[..., Any], Batch], Any]) -> Iterator[None]:
    """Sends each call of a repeated block to `around`, with the block's own `forward`. The model must be a copy."""

    def wrapped(forward: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(forward)(lambda *args, **kwargs: around(forward, Batch(args, kwargs)))

    with ExitStack() as stack:
        for block in repeated_blocks(model):
            stack.callback(setattr, block, "forward", block.forward)
            block.forward = wrapped(block.forward)
        yield


def follow_exits(
    blocks: list[BlockCall], ends: list[tuple[GradientEdge, Tensor]], stack: ExitStack
) -> list[GradientEdge]:
    """Finds where values leave each block, which may be through a cache or an attribute as well as its result.

    Until `stack` closes, a backward pass from `ends` adds to the dropped blocks' `arriving`. It must ask for the
    gradients of the edges that are returned here.
    """
    owners = {number: block for block in blocks for number in range(block.first_node, block.end_node)}
    wanted = []

    def note_exit(edge: tuple[Node, int], reader: BlockCall | None) -> BlockCall | None:
        """Notes that `reader` uses a value. Returns the block that made it, if that is another one and was dropped."""
        block = owners.get(number_of(edge[0]))
        if block is None or block is reader:
            return None
        block.can_be_skipped &= edge in block.returned
        if not block.dropped:
            return None
        wanted.append(GradientEdge(*edge))
        return block

    for end, gradient in ends:
        edge = end.node, end.output_nr
        dropped = note_exit(edge, reader=None)
        if dropped:
            _add_arriving(dropped, edge, gradient)
    seen = {end.node for end, _ in ends}
    pending = list(seen)
    while pending:
        node = pending.pop()
        for index, (source, output_number) in enumerate(node.next_functions):
            if source is None:
                continue
            edge = source, output_number
            dropped = note_exit(edge, reader=owners.get(number_of(node)))
            if dropped:
                stack.enter_context(node.register_hook(partial(_on_backward, dropped, edge, index)))
            if source not in seen:
                seen.add(source)
                pending.append(source)
    return wanted


def _on_backward(
    block: BlockCall, edge: tuple[Node, int], index: int, sent: tuple[Tensor | None, ...], _received: Any
) -> None:
    """A hook on a node whose operand number `index` came out of the block."""
    gradient = sent[index]
    if gradient is not None:
        _add_arriving(block, edge, gradient)


def _add_arriving(block: BlockCall, edge: tuple[Node, int], gradient: Tensor) -> None:
    block.arriving[edge] = block.arriving[edge] + gradient if edge in block.arriving else gradient


def differentiate(block: BlockCall) -> None:
    """Gives each of a restored block's ops the gradient that a backward pass through the whole model would."""
    connected = [kept for kept in block.kept if kept.edge]
    if block.arriving and connected:
        exits: list[Any] = [GradientEdge(*edge) for edge in block.arriving]
        edges: list[Any] = [kept.edge for kept in connected]
        gradients = torch.autograd.grad(
            exits, edges, list(block.arriving.values()), retain_graph=True, allow_unused=True
        )
        for kept, gradient in zip(connected, gradients, strict=True):
            kept.gradient = gradient
