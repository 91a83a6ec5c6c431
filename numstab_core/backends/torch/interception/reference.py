"""The independent full-precision run: each op's values, and how much each of them matters to the output."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from numstab_core.backends.torch.interception.block_calls import (
    BlockCall,
    NotRepeatableError,
    ReferenceValue,
    around_blocks,
    differentiate,
    follow_exits,
)
from numstab_core.backends.torch.interception.keeping import ValueKeeper
from numstab_core.backends.torch.isolation import generator_of
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Workload, drawing, forward, fresh
from numstab_core.engine.executable import Outputs, Probe
from numstab_core.engine.op_records import OpKey

KEPT_BYTES = 400_000_000  # of the blocks' values, and as much again of gradients. Further blocks are run again.

Keeping = Callable[[nn.Module, torch.device, bool, float], ValueKeeper]


class RecordedReference:
    """Runs the reference, and then gives a tracer the value and the gradient of any of its ops.

    Of the blocks that do not fit `room`, one at a time is in memory. Autograd's graph is that of the whole model,
    without its tensors, so a gradient is the same either way. Raises NotRepeatableError if a block cannot be run again.
    """

    def __init__(
        self, workload: Workload, device: torch.device, probe: Probe | None, room: float, keeping: Keeping = ValueKeeper
    ) -> None:
        self._copy, self._device, self._probed = fresh(workload), device, probe is not None
        self._in_memory: BlockCall | None = None
        self._has_gradients = self._has_ended = False
        self._repeated: set[BlockCall] = set()
        self._keeping = keeping
        keeper = self.keeper = keeping(self._copy.model.requires_grad_(False), device, self._probed, room)
        # The graph holds these hooks, and Python's collector cannot see a cycle that runs through it.
        weakref.finalize(self, keeper.forget)
        this = weakref.proxy(self)
        self._unpack = lambda kept: this.value_of(kept)
        # Saved tensors are kept as values are, so in-place ops that autograd would refuse are fine.
        with torch.set_grad_enabled(self._probed), saved_tensors_hooks(keeper.keep, self._unpack):
            with around_blocks(self._copy.model, keeper.run_block):
                self.outputs: Outputs = forward(self._copy, device, keeper)
            ends = [
                (value, gradient) for value, gradient in (probe(self.outputs) if probe else ()) if value.requires_grad
            ]
        self.ops, self.blocks, self.differentiable, self._has_ended = keeper.ops, keeper.blocks, bool(ends), True
        self._send_back(ends)
        for block in self.blocks:
            block.can_be_skipped &= self.differentiable  # only gradients show all that leaves a block
            if block.dropped and block not in self._repeated:
                self._restore(block)

    def value(self, key: OpKey) -> Tensor:
        return self.value_of(self.ops[key])

    def gradient(self, key: OpKey) -> Tensor | None:
        kept = self.ops[key]
        if kept.block and kept.block.dropped:
            self.value_of(kept)
            if not self._has_gradients:
                differentiate(kept.block)
                self._has_gradients = True
        return kept.gradient

    def _send_back(self, ends: list[tuple[Tensor, Tensor]]) -> None:
        connected = [kept for kept in self.ops.values() if kept.edge and not (kept.block and kept.block.dropped)]
        with ExitStack() as stack:
            exits = follow_exits(self.blocks, [(get_gradient_edge(value), sent) for value, sent in ends], stack)
            edges: list[Any] = [kept.edge for kept in connected] + exits
            if ends and edges:
                values, probes = zip(*ends, strict=True)
                found = torch.autograd.grad(values, edges, probes, retain_graph=bool(exits), allow_unused=True)
                for kept, gradient in zip(connected, found, strict=False):
                    kept.edge, kept.gradient = None, gradient

    def value_of(self, kept: ReferenceValue) -> Tensor:
        if kept.value is None and kept.block:
            self._restore(kept.block)
        assert kept.value is not None
        return kept.value

    def _restore(self, block: BlockCall) -> None:
        if not self._has_ended:  # the model differentiates inside its own forward pass
            raise NotRepeatableError
        if self._in_memory:
            self._in_memory.release()
        self._in_memory, self._has_gradients = block, False
        try:
            again, result = self._run_again(block)
        except Exception as error:
            raise NotRepeatableError from error
        assert block.after
        if [kept.shape for kept in again] != [kept.shape for kept in block.kept] or not _same(
            result, block.after.values
        ):
            raise NotRepeatableError
        for kept, new in zip(block.kept, again, strict=True):
            kept.value, new.value = new.value, None
        self._repeated.add(block)

    def _run_again(self, block: BlockCall) -> tuple[list[ReferenceValue], Any]:
        model, before = self._copy.model, block.before
        keeper = self._keeping(model, self._device, self._probed, math.inf)
        keeper.position, keeper.block = before.position, BlockCall(before, 0)
        with torch.set_grad_enabled(self._probed), drawing(self._copy, self._device):
            generator_of(self._device).set_state(before.random_state)
            arguments = before.values.mapped(
                torch.clone if block.writes_to_inputs else lambda tensor: tensor, {id(m): m for m in model.modules()}
            )
            module = model.get_submodule(before.position.module)
            with saved_tensors_hooks(keeper.keep, self._unpack), keeper.watching(module, before.position.module):
                result = module.forward(*arguments.args, **arguments.kwargs)
        again = list(keeper.block.kept)
        keeper.blocks.append(keeper.block)
        keeper.forget()
        return again, result


def _same(found: Any, expected: Any) -> bool:
    """To within the order of a GPU's sums."""
    first, second = list(tensors_in(found)), list(tensors_in(expected))
    return [t.shape for t in first] == [t.shape for t in second] and all(
        torch.equal(x, y) or torch.allclose(x, y, 0, 1e-6 * float(y.detach().nan_to_num(0, 0, 0).abs().max()), True)
        for x, y in zip(first, second, strict=True)
    )
