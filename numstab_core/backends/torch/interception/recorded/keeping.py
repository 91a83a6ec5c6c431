"""Keeps what the reference's ops give, within a bound on memory."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.interception.recorded.block_calls import BlockCall, Boundary, ReferenceValue, Window
from numstab_core.backends.torch.isolation import generator_of
from numstab_core.backends.torch.private import base_of, next_node_number, tree_leaves, version_of
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor, storage_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpKey

_PLAIN = (Tensor, int, float, str, type(None))


class _JoinTheGraph(torch.autograd.Function):
    """Puts a tensor into the graph in its own memory, as the result of a cast that changes nothing has to be."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, _zero: Tensor) -> Tensor:
        context.mark_dirty(tensor)  # so that it is no view, which could not be written to
        return tensor

    @staticmethod
    def backward(_context: Any, *_gradients: Tensor) -> tuple[None, None]:
        return None, None


class ValueKeeper(Interceptor):
    """Keeps each op's values without copying them, until an in-place op is about to overwrite them.

    Once the blocks' values pass `room` bytes, each further block is dropped as it ends. What went into it stays.
    """

    def __init__(self, model: nn.Module, device: torch.device, differentiate: bool, room: float) -> None:
        super().__init__()
        self.ops: dict[OpKey, ReferenceValue] = {}
        self.blocks: list[BlockCall] = []
        self.block: BlockCall | None = None  # that is running
        self._differentiate = differentiate
        self._room = room
        self._generator = generator_of(device)
        self._modules_as_they_are = {id(module): module for module in model.modules()}
        self._aliases: defaultdict[int, list[weakref.ref[Tensor]]] = defaultdict(list)  # by their storage
        self._zero = torch.zeros((), requires_grad=True)  # adding it puts a value into autograd's graph

    def _alias(self, tensor: Tensor) -> Tensor:
        """A tensor that shares this one's memory, for as long as nothing writes to that."""
        with self.paused():
            alias = tensor.detach()
            if alias.layout == torch.strided:
                self._aliases[storage_of(alias)].append(weakref.ref(alias))
        return alias

    def keep(self, tensor: Tensor) -> ReferenceValue:
        """Keeps a tensor's present values, as part of the block that is running."""
        kept = ReferenceValue(self._alias(tensor), tuple(tensor.shape), self.block)
        if self.block:
            self.block.kept.append(kept)
        return kept

    def _copy_aliases_of(self, tensor: Tensor) -> None:
        """Gives all that is kept of a tensor memory of its own, before the tensor is overwritten."""
        for weak_alias in self._aliases.pop(storage_of(tensor), []):
            alias = weak_alias()
            if alias is not None:
                alias.data = alias.data.clone()

    def handle(self, call: Call) -> Any:
        if call.written is not None and call.written.layout == torch.strided:
            self._copy_aliases_of(call.written)
        # An error travels on through no_grad and detach, so here the gradient does too.
        with torch.set_grad_enabled(self._differentiate and not _asks_for_whole_numbers(call)):
            result = call.args[0].view_as(call.args[0]) if call.op in ("detach", "data") else call.run()
            value = call.real_or_complex_value(result)
            if value is None or (call.is_view(value) and call.op not in op_names.CASTS):
                return result
            is_weight = isinstance(value, LazyTensor) and call.op in op_names.CASTS
            if self._differentiate and not value.requires_grad and not is_weight:
                result = call.with_value(result, partial(self._in_the_graph, call))
                value = call.real_or_complex_value(result)
                assert value is not None
        if not self.needs(call):
            return result
        kept = self.ops[call.key] = self.keep(value)
        base = None if call.is_view(value) else base_of(value)
        if base is not None and base.requires_grad and base.dtype == value.dtype:
            kept.edge, kept.window = get_gradient_edge(base), Window.onto(base, value)
        elif value.requires_grad:
            kept.edge = get_gradient_edge(value)
        kept.constants = call.constants
        if self.block:
            self.block.keys.add(call.key)
        return result

    def _in_the_graph(self, call: Call, result: Tensor) -> Tensor:
        """The op's result, such that it gets a gradient. Without one, it would seem not to reach the output."""
        if not call.is_view(result):
            return result + self._zero
        if _only_moves(call):
            return result
        joined: Tensor = _JoinTheGraph.apply(result.detach(), self._zero)  # type: ignore[no-untyped-call]
        return joined

    def needs(self, call: Call) -> bool:
        """Whether an op's result and its gradient are kept. A tracer needs them all."""
        return True

    def forget(self) -> None:
        """Lets go of autograd's graph, which holds this keeper in turn."""
        for kept in self.ops.values():
            kept.edge = None
        for block in self.blocks:
            block.kept.clear()
            block.returned.clear()
            block.arriving.clear()
        self.ops.clear()
        self.blocks.clear()

    def boundary(self, values: Batch) -> Boundary | None:
        """The run's state, with a block's arguments or result. None if they hold something that cannot be copied."""
        with self.paused(), suppress(NumstabError):
            copy = values.mapped(
                lambda tensor: self._alias(tensor).requires_grad_(tensor.requires_grad), self._modules_as_they_are
            )
            return Boundary(copy, self.position, self._generator.get_state())
        return None

    def run_block(self, forward: Callable[..., Any], arguments: Batch) -> Any:
        """Runs one call of a block for `around_blocks`, and notes what it takes to repeat or to skip that call."""
        before = None if self.block else self.boundary(arguments)
        if before is None:
            return forward(*arguments.args, **arguments.kwargs)
        inputs = list(tensors_in(arguments))
        versions = list(map(version_of, inputs))
        block = self.block = BlockCall(before, first_node=next_node_number())
        try:
            result = forward(*arguments.args, **arguments.kwargs)
        finally:
            self.block = None
        with self.paused():
            edges = [get_gradient_edge(tensor) for tensor in tensors_in(result) if tensor.requires_grad]
            block.end_node = next_node_number()
            block.after = self.boundary(Batch((result,), {}))
            block.returned = {(edge.node, edge.output_nr) for edge in edges}
            block.writes_to_inputs = versions != list(map(version_of, inputs))
            leaves = tree_leaves((arguments.args, arguments.kwargs, result))
            is_plain = all(isinstance(leaf, _PLAIN) for leaf in leaves)  # any other object, such as a cache, may change
            block.can_be_skipped = is_plain and bool(edges) and not block.writes_to_inputs
            sizes = {storage_of(kept.value): kept.value.nbytes for kept in block.kept if _takes_memory(kept.value)}
        self._room -= sum(sizes.values())
        if self._room < 0 and block.after:
            block.dropped = True
            block.release()
        self.blocks.append(block)
        return result


def _only_moves(call: Call) -> bool:
    """Whether it is a `to` that names no type, neither directly nor by another tensor."""
    names_a_type = any(isinstance(value, torch.dtype) for value in (*call.args, *call.kwargs.values()))
    return call.op == "to" and len(call.sources) == 1 and not names_a_type


def _asks_for_whole_numbers(call: Call) -> bool:
    """Whether the op is to give integers, as cumsum(counts, dtype=torch.int32) is. Autograd refuses that."""
    dtype = call.kwargs.get("dtype")
    return isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)


def _takes_memory(value: Tensor | None) -> TypeGuard[Tensor]:
    return value is not None and value.layout == torch.strided and not isinstance(value, LazyTensor)
