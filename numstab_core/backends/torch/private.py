"""All that numstab uses of torch's private API. Any release may change these, so each has a canary test."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

Wrapper = TypeVar("Wrapper", bound=Tensor)

DispatchMode = _python_dispatch.TorchDispatchMode  # unlike a function mode, it is on inside a backward pass too
COPY_OP = torch.ops.aten._to_copy.default  # what `Tensor.to` becomes, where it has to copy


def tree_leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def tree_map(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest of tuples, lists, dicts and torch's own result types, with `change` applied to all else."""
    if isinstance(tree, Tensor | int | float | None):  # pytree is slow to find that out
        return change(tree)
    if type(tree) in (tuple, list):
        return type(tree)(tree_map(change, item) for item in tree)
    if type(tree) is dict:
        return {key: tree_map(change, item) for key, item in tree.items()}
    return _pytree.tree_map(change, tree)


def version_of(tensor: Tensor) -> int:
    """A counter that rises whenever the tensor, or a view of it, is written to."""
    return tensor._version


def empty_wrapper(kind: type[Wrapper], like: Tensor, dtype: torch.dtype, device: torch.device) -> Wrapper:
    """A tensor with no memory of its own, whose class answers each op in `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=dtype, device=device)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that one of the dispatcher's ops writes to."""
    if not op._schema.is_mutable:
        return []
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
    return tree_leaves([given.get(name) for name in written])


def result_types(op: Any) -> set[str]:
    """The types that one of the dispatcher's ops returns, such as "Tensor" and "List[Tensor]"."""
    return {str(result.type) for result in op._schema.returns}


def takes_keyword(op: Any, name: str) -> bool:
    """Whether one of the dispatcher's ops has an argument that is only given by this name."""
    return any(argument.name == name and argument.kwarg_only for argument in op._schema.arguments)


def unwatched() -> AbstractContextManager[Any]:
    """A context in which no function mode sees torch's functions."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


def next_node_number() -> int:
    """The number that autograd will give to the next node of its graph."""
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Any) -> int:
    """The number that autograd gave to a node of its graph. Later nodes have higher ones."""
    number: int = node._sequence_nr()
    return number


def run_body(function: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs one of torch's Python functions, so that the current mode sees the ops inside it, and not it again."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    return run_unchecked(function, *args, **kwargs)


def run_unchecked(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a copy of the function, in which `has_torch_function` is false. That check may be in one of its helpers."""

    def unchecked(value: Any) -> Any:
        return partial(run_unchecked, value) if inspect.isfunction(value) else value

    names = dict(function.__globals__)
    for name in names.keys() & function.__code__.co_names:
        if name.startswith("has_torch_function"):
            names[name] = lambda *_: False
        elif name.startswith("_"):
            names[name] = unchecked(names[name])
    cells = tuple(CellType(unchecked(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy(*args, **kwargs)


def is_inside_vmap() -> bool:
    """Whether vmap or another of torch.func's transforms is running. They hide their tensors' values."""
    return torch._C._functorch.maybe_current_level() is not None


def backward_pass_id() -> int | None:
    """The id of the backward pass that is running, if one is."""
    task_id = torch._C._current_graph_task_id()
    return None if task_id == -1 else task_id


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Has the callback called when the running backward pass ends, after those that were queued before it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def norms_of(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """The L2 norm of each tensor, in one kernel launch for each device."""
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def uncompiled(model: nn.Module) -> nn.Module:
    """What torch.compile wraps, or the model itself."""
    return getattr(model, "_orig_mod", model)


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@contextmanager
def around_each_module(model: nn.Module, before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Gives every module a first forward pre-hook, and a last forward hook that is called even if it raises.

    The public way makes a handle for each, which for every batch comes to a twentieth of a small model's run.
    """
    modules = list(model.modules())
    key: Any = object()
    for module in modules:
        pre_hooks: Any = module._forward_pre_hooks
        pre_hooks[key], module._forward_hooks[key], module._forward_hooks_always_called[key] = before, after, True
        pre_hooks.move_to_end(key, last=False)
    try:
        yield
    finally:
        for module in modules:
            for hooks in (module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called):
                hooks.pop(key, None)


def is_flattened_by_fsdp(weight: Tensor) -> bool:
    """Whether the first FSDP has made the weight a view into one of its flat shards."""
    return hasattr(weight, "_fsdp_flattened")


def saved_factors(node: Any) -> tuple[Tensor, Tensor] | None:
    """Both factors of a batched matrix product, if its node holds them and reading them would run no hook."""
    if node.name() != "BmmBackward0" or getattr(node._raw_saved_self, "unpack_hook", True) is not None:
        return None
    left, right = node._saved_self, node._saved_mat2
    return None if left is None or right is None else (left.detach(), right.detach())


def scaler_is_on(scaler: Any) -> bool:
    """Whether a loss scaler is enabled. One that is not torch's has no switch, and always is."""
    return bool(getattr(scaler, "_enabled", True))


def is_collective(function: Callable[..., Any]) -> bool:
    """Whether the function waits for other ranks."""
    return "distributed" in str(getattr(function, "__module__", "")) or "c10d" in str(getattr(function, "_name", ""))


@contextmanager
def cuda_autocast_allowed() -> Iterator[None]:
    """Lets a model turn on `autocast("cuda")` without a GPU, where torch would silently leave it off."""
    amp: Any = torch.cuda.amp.common
    cuda: Any = torch.cuda
    originals = amp.amp_definitely_not_available, cuda.is_bf16_supported
    amp.amp_definitely_not_available = lambda: False
    cuda.is_bf16_supported = lambda *_, **__: True
    try:
        yield
    finally:
        amp.amp_definitely_not_available, cuda.is_bf16_supported = originals


def eagerly() -> AbstractContextManager[Any]:
    """A context in which compiled code runs as it was written. If there is none, the compiler is not loaded."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def scripts_as_written() -> Iterator[None]:
    """A context in which a function under `torch.jit.script` runs its Python source, so that its ops can be seen."""
    kind: Any = torch.jit.ScriptFunction
    compiled_call = kind.__call__

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(function, "_torchdynamo_inline", partial(compiled_call, function))(*args, **kwargs)

    kind.__call__ = call
    try:
        yield
    finally:
        kind.__call__ = compiled_call


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` by oneDNN. Its public way in, `to_mkldnn`, copies both operands and the result."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")
    return result


def packed_for_onednn(weight: Tensor) -> Tensor:
    """The weight in the layout into which `onednn_linear` would otherwise copy it at every call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
    return packed


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd knows this one to be a view of, if any."""
    return tensor._base
