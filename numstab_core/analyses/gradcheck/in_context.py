"""Finds the faults of a backward pass that are no wrong formula: writing in place, and recomputing differently."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from numstab_core.analyses.gradcheck.problem import GradientProblem
from numstab_core.backends.torch.graphs import gradients_of, nodes_from
from numstab_core.backends.torch.private import DispatchMode, next_node_number, number_of
from numstab_core.backends.torch.tree import is_real, tensors_in

_SAME = 1e-9  # relative, between two float64 gradients


@dataclass(frozen=True)
class HarmfulWrite:
    """An autograd.Function whose backward overwrites a tensor that another part of the backward pass still needs."""

    module: str
    function: str
    tensor: str  # in words

    @property
    def sentence(self) -> str:
        return f"It overwrites {self.tensor} in place, and another op still needs that. Write into a new tensor."


def harmful_write(problem: GradientProblem) -> HarmfulWrite | None:
    """Give each autograd.Function in turn its own copies, where it stands, and see whether the gradient changes."""
    with _numbering(problem.module) as spans:
        outputs = problem.graph()
    upstream = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0), dtype=outputs.dtype)
    nodes = _custom_nodes(outputs)
    writers: dict[int, str] = {}
    for index, node in enumerate(nodes):
        _watch_writes(node, partial(writers.setdefault, index))
    as_it_is = problem.gradients(upstream, outputs)

    for index, tensor in writers.items():
        outputs = problem.graph()
        _undo_writes(_custom_nodes(outputs)[index])
        undone = problem.gradients(upstream, outputs)
        if any((undone[name] - gradient).norm() > _SAME * gradient.norm() for name, gradient in as_it_is.items()):
            module = next((name for name, span in spans if number_of(nodes[index]) in span), "")
            return HarmfulWrite(module, type(nodes[index]).__name__.removesuffix("Backward"), tensor)
    return None


@contextmanager
def _numbering(model: nn.Module | None) -> Iterator[list[tuple[str, range]]]:
    """Collect the numbers of the autograd nodes that each call of a submodule makes. Inner calls come first."""
    spans: list[tuple[str, range]] = []
    starts: list[int] = []

    def leave(name: str, *_: Any) -> None:
        spans.append((name, range(starts.pop(), next_node_number())))

    with ExitStack() as stack:
        for name, module in model.named_modules() if model else ():
            stack.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(next_node_number())))
            stack.enter_context(module.register_forward_hook(partial(leave, name)))
        yield spans


def _custom_nodes(output: Tensor) -> list[Any]:
    return [node for node in nodes_from([output.grad_fn]) if isinstance(node, BackwardCFunction)]


def _saved_by(node: Any) -> list[Tensor]:
    return [tensor.data for tensor in node.saved_tensors if is_real(tensor)]


def _watch_writes(node: Any, on_write: Callable[[str], object]) -> None:
    """Report what the node's backward changes. It goes by values, since a kernel's writes leave no other trace."""
    watched: list[tuple[str, Tensor, Tensor]] = []

    def before(received: tuple[Tensor | None, ...]) -> None:
        watched.extend(("its incoming gradient", tensor, tensor.clone()) for tensor in tensors_in(received))
        watched.extend(("a tensor that it saved", tensor, tensor.clone()) for tensor in _saved_by(node))

    def after(*_: Any) -> None:
        for words, tensor, earlier in watched:
            if not torch.equal(tensor.nan_to_num(), earlier.nan_to_num()):
                on_write(words)

    node.register_prehook(before)
    node.register_hook(after)


def _undo_writes(node: Any) -> None:
    """Give the node copies of its incoming gradients, and put its saved tensors back once it has run."""
    saved = [(tensor, tensor.clone()) for tensor in _saved_by(node)]

    def copies(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else gradient.clone() for gradient in gradients)

    def after(sent: tuple[Tensor | None, ...], _received: Any) -> tuple[Tensor | None, ...]:
        sent = copies(sent)
        for tensor, earlier in saved:
            tensor.copy_(earlier)
        return sent

    node.register_prehook(copies)
    node.register_hook(after)


def is_recomputed_differently(run: Callable[[], Tensor]) -> bool:
    """Whether the backward pass of `run`'s result repeats some of its forward pass, and gets other values."""
    forward, backward = _OpResults(), _OpResults()
    with torch.enable_grad():
        with forward:
            output = run()
        if not output.requires_grad:
            return False
        leaves = [node.variable for node in nodes_from([output.grad_fn]) if hasattr(node, "variable")]
        with backward:
            gradients_of(output, leaves, torch.ones_like(output))
    repeated = (result for result in backward.recomputed if result.place in forward.sums)
    return any(not any(math.isclose(total, first) for first in forward.sums[place]) for place, total in repeated)


class _OpResult(NamedTuple):
    """The weighted sum of what an op gave, with its name and its shape as its place."""

    place: tuple[str, tuple[int, ...]]
    total: float


class _OpResults(DispatchMode):
    """Sums up what each op gives. In a backward pass, only a forward pass that is recomputed runs with gradients on."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sums: defaultdict[tuple[str, tuple[int, ...]], list[float]] = defaultdict(list)
        self.recomputed: list[_OpResult] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if is_real(result) and result.layout == torch.strided and not op.is_view and "empty" not in str(op):
            values = result.detach().nan_to_num(0, 0, 0).reshape(-1)
            summed = _OpResult((str(op), tuple(result.shape)), float(values.double() @ _ramp(len(values))))
            self.sums[summed.place].append(summed.total)
            if torch.is_grad_enabled():
                self.recomputed.append(summed)
        return result


def _ramp(length: int) -> Tensor:
    """Weights that tell two masks apart although they keep as many values."""
    return torch.linspace(1, 2, length, dtype=torch.float64).sqrt()
