"""The independent full-precision run: each op's values, and how much each of them matters to the output."""

import math
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from numstab_core.backends.torch.interception.recorded.block_calls import (
    BlockCall,
    NotRepeatableError,
    ReferenceValue,
    around_blocks,
    differentiate,
    follow_exits,
)
from numstab_core.backends.torch.interception.recorded.keeping import ValueKeeper
from numstab_core.backends.torch.isolation import generator_of, switches_off
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Workload, drawing, forward, fresh, in_its_arithmetic
from numstab_core.engine.executable import Outputs, Probe
from numstab_core.engine.ops.op_records import OpKey

KEPT_BYTES = 400_000_000  # of the blocks' values, and as much again of gradients. Further blocks are run again.
_REORDERED_SUM = 1e-6  # of a tensor's peak: how far fp32 sums move when their order changes

Keeping = Callable[[nn.Module, torch.device, bool, float], ValueKeeper]  # ValueKeeper's constructor, or a subclass's


class RecordedReference:
    """Runs the reference, and then gives a tracer the value and the gradient of any of its ops.

    Of the blocks that do not fit `room`, one at a time is in memory. Autograd's graph is that of the whole model,
    without its tensors, so a gradient is the same either way. Raises NotRepeatableError if a block cannot be run again.
    """

    def __init__(
        self, workload: Workload, device: torch.device, probe: Probe | None, room: float, keeping: Keeping = ValueKeeper
    ) -> None:
        self._workload = fresh(workload)
        self._device = device
        self._is_probed = probe is not None
        self._new_keeper = keeping
        self._restored_block: BlockCall | None = None  # the one dropped block whose values are in memory
        self._has_gradients = False  # for that block
        self._repeated: set[BlockCall] = set()  # the blocks that have given the same values a second time
        self._has_ended = False

        self.keeper = keeping(self._workload.model.requires_grad_(False), device, self._is_probed, room)
        # The graph holds these hooks, and Python's collector cannot see a cycle that runs through it.
        weakref.finalize(self, self.keeper.forget)
        weak_self = weakref.proxy(self)
        self._unpack = lambda kept: weak_self.value_of(kept)
        # Saved tensors are kept as values are, so in-place ops that autograd would refuse are fine.
        with torch.set_grad_enabled(self._is_probed), saved_tensors_hooks(self.keeper.keep, self._unpack):
            with around_blocks(self._workload.model, self.keeper.run_block), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")  # which only ours have
                self.outputs: Outputs = forward(self._workload, device, self.keeper)
            probed = probe(self.outputs) if probe else ()
            ends = [(value, gradient) for value, gradient in probed if value.requires_grad]
        self._has_ended = True

        self.ops = self.keeper.ops
        self.blocks = self.keeper.blocks
        self.differentiable = bool(ends)
        self._backward(ends)
        for block in self.blocks:
            block.can_be_skipped &= self.differentiable  # only gradients show all that leaves a block
            if block.dropped and block not in self._repeated:
                self._restore(block)

    def value(self, key: OpKey) -> Tensor:
        """The result of one of the reference's ops."""
        return self.value_of(self.ops[key])

    def gradient(self, key: OpKey) -> Tensor | None:
        """What each element of an op's result means to the output. None if no differentiable path leads there."""
        kept = self.ops[key]
        if kept.block and kept.block.dropped:
            self.value_of(kept)
            if not self._has_gradients:
                with switches_off():
                    differentiate(kept.block)
                self._has_gradients = True
        return kept.window.part_of(kept.gradient) if kept.window and kept.gradient is not None else kept.gradient

    def _backward(self, ends: list[tuple[Tensor, Tensor]]) -> None:
        """Sends these gradients back from the outputs: to each op that is in memory, and to the dropped blocks."""
        connected = [kept for kept in self.ops.values() if kept.edge and not (kept.block and kept.block.dropped)]
        with ExitStack() as stack:
            exits = follow_exits(self.blocks, [(get_gradient_edge(value), sent) for value, sent in ends], stack)
            edges: list[Any] = [kept.edge for kept in connected] + exits
            if ends and edges:
                values, probes = zip(*ends, strict=True)
                gradients = torch.autograd.grad(values, edges, probes, retain_graph=bool(exits), allow_unused=True)
                for kept, gradient in zip(connected, gradients, strict=False):
                    kept.edge, kept.gradient = None, gradient

    def value_of(self, kept: ReferenceValue) -> Tensor:
        """A kept tensor's values, for which its block is run again if it was dropped."""
        if kept.value is None and kept.block:
            self._restore(kept.block)
        assert kept.value is not None
        return kept.value

    def _restore(self, block: BlockCall) -> None:
        """Brings a dropped block's values back into memory, in place of the last such block's."""
        if not self._has_ended:  # the model differentiates inside its own forward pass
            raise NotRepeatableError
        if self._restored_block:
            self._restored_block.release()
        self._restored_block = block
        self._has_gradients = False
        try:
            again, result = self._run_again(block)
        except Exception as error:  # the model's own code may raise anything when it is run out of turn
            raise NotRepeatableError from error
        assert block.after
        has_same_ops = [kept.shape for kept in again] == [kept.shape for kept in block.kept]
        if not has_same_ops or not _are_same(result, block.after.values):
            raise NotRepeatableError
        for kept, new in zip(block.kept, again, strict=True):
            kept.value = new.value
            new.value = None
        self._repeated.add(block)

    def _run_again(self, block: BlockCall) -> tuple[list[ReferenceValue], Any]:
        """Runs a block from its recorded arguments. Returns the values that it kept this time, and its result."""
        model = self._workload.model
        before = block.before
        keeper = self._new_keeper(model, self._device, self._is_probed, math.inf)
        keeper.position = before.position
        keeper.block = BlockCall(before, first_node=0)
        # A tracer asks for this in the middle of the candidate's run, whose switches are then set.
        with switches_off(), torch.set_grad_enabled(self._is_probed), drawing(self._workload, self._device):
            generator_of(self._device).set_state(before.random_state)
            protect = torch.clone if block.writes_to_inputs else lambda tensor: tensor
            modules_as_they_are = {id(module): module for module in model.modules()}
            arguments = before.values.mapped(protect, modules_as_they_are)
            module = model.get_submodule(before.position.module)
            with (
                saved_tensors_hooks(keeper.keep, self._unpack),
                keeper.watching(module, before.position.module),
                in_its_arithmetic(self._workload),
            ):
                result = module.forward(*arguments.args, **arguments.kwargs)
        again = list(keeper.block.kept)
        keeper.blocks.append(keeper.block)
        keeper.forget()
        return again, result


def _are_same(result: Any, expected: Any) -> bool:
    """Whether two results hold the same tensors, to within the order of a GPU's sums."""
    first, second = list(tensors_in(result)), list(tensors_in(expected))
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    return all(map(_are_close, first, second))


def _are_close(result: Tensor, expected: Tensor) -> bool:
    if torch.equal(result, expected):
        return True
    peak = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(result, expected, rtol=0, atol=_REORDERED_SUM * peak, equal_nan=True)
