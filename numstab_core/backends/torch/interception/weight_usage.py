"""Notes which of a model's weights its ops have used, so that the judge can name the parts that never ran."""

from collections.abc import Iterator

from torch import Tensor, nn

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.weights.lazy_tensors import offset_of, storage_of
from numstab_core.engine import name_guesses
from numstab_core.engine.judging.reach import WeightUse

_TAKING_APART = ("getitem", "transpose", "T", "mT", "unbind")  # a stack of experts, which uses none of them


class WeightUsage:
    """An interceptor shows it each call of one model. Experts that are stacked in one weight count one by one."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._idle = set(map(id, self._parameters.values()))
        self._stacks = {
            storage_of(weight): weight
            for name, weight in self._parameters.items()
            if weight.dim() == 3 and weight.is_floating_point() and name_guesses.belongs_to_experts(name)
        }
        self._used_experts: dict[Tensor, set[int]] = {weight: set() for weight in self._stacks.values()}

    def note(self, call: Call) -> None:
        for operand in call.operands:
            if id(operand) in self._idle and not _ignores_its_weights(call):
                self._idle.remove(id(operand))
            stack = self._stacks.get(storage_of(operand)) if self._stacks else None
            if stack is not None and call.op not in _TAKING_APART and not _ignores_its_weights(call):
                self._used_experts[stack].update(_experts_in(call, operand, stack))

    def result(self) -> WeightUse:
        """All the model's floating-point weights, and those that were used."""
        sizes, matrices, used = {}, set(), set()
        for name, weight, is_used in self._weights():
            sizes[name] = weight.numel()
            if weight.dim() > 1:
                matrices.add(name)
            if is_used:
                used.add(name)
        return WeightUse(sizes, frozenset(matrices), idle=frozenset(sizes.keys() - used))

    def _weights(self) -> Iterator[tuple[str, Tensor, bool]]:
        for name, weight in self._parameters.items():
            experts = self._used_experts.get(weight)
            if experts:
                yield from ((f"{name}.{index}", weight[index], index in experts) for index in range(len(weight)))
            elif weight.is_floating_point():
                yield name, weight, id(weight) not in self._idle


def _ignores_its_weights(call: Call) -> bool:
    """Whether the call runs on no rows at all, or multiplies by 0, as code does to keep idle weights in the graph."""
    if any(isinstance(argument, Tensor) and not argument.numel() for argument in call.args[:2]):
        return True
    return call.op == "mul" and any(isinstance(factor, int | float) and factor == 0 for factor in call.args)


def _experts_in(call: Call, operand: Tensor, stack: Tensor) -> list[int]:
    """The experts that a call computes with, given its operand that is a view of their stack."""
    if operand.numel() < stack.numel():
        return [(offset_of(operand) - offset_of(stack)) // stack.stride(0)]
    ends = call.kwargs.get("offs", call.args[-1]) if call.op == "grouped_mm" else None
    if isinstance(ends, Tensor) and ends.shape == (len(stack),):  # where the rows for each expert end
        return ends.diff(prepend=ends.new_zeros(1)).nonzero().flatten().tolist()
    return list(range(len(stack)))
