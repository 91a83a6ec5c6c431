"""A canary for each private API of torch that numstab uses. If one fails after an upgrade, mend private.py."""

import ast
import inspect
from collections import UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import numstab_core
from numstab_core.backends.torch import private
from numstab_core.backends.torch.tree import tensors_in


def test_tree_leaves():
    assert private.tree_leaves(({"b": 1, "a": [2, (3,)]}, 4)) == [1, 2, 3, 4]


def test_tree_map():
    pair = namedtuple("Pair", "left right")
    found = private.tree_map(lambda x: x * 2, [pair(1, {"a": 2}), torch.tensor([1.0, 3.0]).max(0)])
    assert (found[0].right, found[1].values.item(), found[1].indices.item()) == ({"a": 4}, 6, 2)


def test_version_of():
    tensor = torch.zeros(4)
    before = private.version_of(tensor)
    tensor.add(1)
    assert private.version_of(tensor) == before
    tensor[:2].add_(1)
    assert private.version_of(tensor) > before


def test_empty_wrapper():
    class Sevens(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7 if func is private.COPY_OP else 0)

    wrapper = private.empty_wrapper(Sevens, torch.ones(2, 3).T, torch.float16, torch.device("cpu"))
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((3, 2), (1, 3), torch.float16)
    assert wrapper.float() == 7


def test_written_arguments():
    add = torch.ops.aten.add
    assert private.written_arguments(add.Tensor, ("x", "y"), {}) == []
    assert private.written_arguments(torch.ops.aten.add_.Tensor, ("x", "y"), {}) == ["x"]
    assert private.written_arguments(add.out, ("x", "y"), {"out": "z"}) == ["z"]


def test_next_node_number():
    before = private.next_node_number()
    torch.ones((), requires_grad=True).exp().exp()
    assert private.next_node_number() == before + 2


def test_number_of():
    expected = private.next_node_number()
    assert private.number_of(torch.ones((), requires_grad=True).exp().grad_fn) == expected


def ops_inside(call, run):
    seen = []

    class Looking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if inspect.isfunction(func) and func.__module__ in ("torch.functional", "torch.nn.functional"):
                with self:
                    return run(func, types, args, kwargs or {})
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    x = torch.tensor([3.0, 4.0])
    with Looking():
        result = call(x)
    torch.testing.assert_close(result, call(x))
    return seen


COMPOSITES = [
    (lambda x: nn.functional.normalize(x, dim=0), "clamp_min"),
    (lambda x: torch.meshgrid(x, x, indexing="ij"), "meshgrid"),  # its check is in a helper
    (lambda x: torch.unique(x, return_counts=True), "_unique2"),  # and this one's is behind a closure
]


@pytest.mark.parametrize(("call", "inner"), COMPOSITES)
def test_run_body(call, inner):
    assert inner in ops_inside(call, private.run_body)


@pytest.mark.parametrize(("call", "inner"), COMPOSITES)
def test_run_unchecked(call, inner):
    seen = ops_inside(call, lambda function, _, args, kwargs: private.run_unchecked(function, *args, **kwargs))
    assert inner in seen
    assert seen == ops_inside(call, private.run_body)


def test_is_inside_vmap():
    seen = []
    torch.vmap(lambda x: (seen.append(private.is_inside_vmap()), x)[1])(torch.ones(2))
    assert (seen, private.is_inside_vmap()) == ([True], False)


def test_backward_pass_id():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.backward_pass_id()))
    for _ in range(2):
        (2 * x).backward()
    assert private.backward_pass_id() is None
    assert len(set(seen) - {None}) == 2


def test_after_backward_pass():
    x, seen = torch.ones((), requires_grad=True), []
    (y := 3 * x).register_hook(lambda _: private.after_backward_pass(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [3]


def test_norms_of():
    norms = private.norms_of([torch.tensor([3.0, 4.0]), torch.full((4,), 6e4, dtype=torch.float16)], torch.float32)
    assert [norm.item() for norm in norms] == [5, 12e4]


def test_uncompiled():
    model = nn.Linear(2, 2)
    assert private.uncompiled(torch.compile(model, backend="eager")) is private.uncompiled(model) is model


def test_is_dropout():
    kinds = (nn.Dropout, nn.Dropout2d, nn.AlphaDropout, nn.ReLU)
    assert [private.is_dropout(kind()) for kind in kinds] == [True, True, True, False]


@pytest.mark.parametrize("enabled", [True, False])
def test_scaler_is_on(enabled):
    assert private.scaler_is_on(torch.amp.GradScaler("cpu", enabled=enabled)) is enabled


def test_is_collective():
    functions = (torch.distributed.all_reduce, torch.ops.c10d.allreduce_.default, torch.add, torch.ops.aten.add.Tensor)
    assert [private.is_collective(function) for function in functions] == [True, True, False, False]


def test_cuda_autocast_allowed():
    with private.cuda_autocast_allowed(), torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled("cuda")


def test_eagerly():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with private.eagerly():
        assert compiled(torch.zeros(())) == 0
    assert compiled(torch.zeros(())) == 1


def test_each_has_a_canary():
    functions = [node.name for node in ast.parse(Path(private.__file__).read_text()).body if hasattr(node, "name")]
    assert [name for name in functions if f"test_{name}" not in globals()] == []


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_no_other_file_that_imports_torch_uses_a_private_name():
    not_torchs = {
        "_fields",
        "_replace",
        "_getframe",
        "_attn_implementation",
        "_is_hf_initialized",
        "_keep_in_fp32_modules",
        "_init_weights",
    }
    files = (path for path in Path(numstab_core.__file__).parent.rglob("*.py") if path != Path(private.__file__))
    used = {name for path in files if "import torch" in path.read_text() for name in private_names(path)}
    assert {name for name in used if name.startswith("_") and not name.startswith("__")} <= not_torchs


def test_tensors_are_found_in_containers_that_pytree_does_not_know():
    @dataclass
    class Output:
        scores: object

    class Row(list):
        pass

    tree = {"a": Output(UserDict(b=torch.tensor(1))), "c": Row([torch.tensor(2), "text", Output]), "d": torch.tensor(3)}
    assert [tensor.item() for tensor in tensors_in(tree)] == [1, 2, 3]


def test_has_forward_hooks():
    layer = nn.Linear(2, 2)
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        with register(lambda *_: None):
            assert private.has_forward_hooks(layer)
        assert not private.has_forward_hooks(layer)


def test_around_each_module():
    model, seen = nn.Sequential(nn.Linear(2, 2)), []
    model.register_forward_pre_hook(lambda *_: seen.append("its own"))
    before, after = (lambda module, *_: seen.append(module)), (lambda *_: seen.append("left"))
    with private.around_each_module(model, before, after), pytest.raises(RuntimeError):
        model(torch.zeros(3))
    assert seen == [model, "its own", model[0], "left", "left"]
    assert not private.has_forward_hooks(model[0])


def test_base_of():
    tensor = torch.zeros(4)
    assert (private.base_of(tensor[1:]) is tensor, private.base_of(tensor)) == (True, None)


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_scripts_as_written():
    @torch.jit.script
    def is_compiled() -> bool:
        return torch.jit.is_scripting()

    with private.scripts_as_written():
        assert not is_compiled()
    assert is_compiled()


def test_dispatch_mode():
    ops = []

    class Listing(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(str(op))
            return op(*args, **(kwargs or {}))

    result = torch.ones((), requires_grad=True).sin()
    with Listing():
        result.backward()
    assert "aten.cos.default" in ops


def test_saved_factors():
    left, right = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 4, 3, requires_grad=True)
    assert all(map(torch.equal, private.saved_factors(left.bmm(right).grad_fn), (left, right)))
    with torch.autograd.graph.save_on_cpu():
        assert private.saved_factors(left.bmm(right).grad_fn) is None
    assert private.saved_factors(left.bmm(right.detach()).grad_fn) is None


def test_is_flattened_by_fsdp():
    from torch.distributed.fsdp import _common_utils

    _common_utils._set_fsdp_flattened(weight := torch.ones(1))
    assert (private.is_flattened_by_fsdp(weight), private.is_flattened_by_fsdp(torch.ones(1))) == (True, False)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_onednn_linear():
    inputs, weight = torch.randn(64, 50).T, torch.randn(64, 70).T
    torch.testing.assert_close(private.onednn_linear(inputs, weight), inputs @ weight.T)


def test_packed_for_onednn():
    inputs, weight = torch.randn(5, 70), torch.randn(33, 70)
    torch.testing.assert_close(private.onednn_linear(inputs, private.packed_for_onednn(weight)), inputs @ weight.T)


def test_result_types():
    aten = torch.ops.aten
    assert [private.result_types(op) for op in (aten.max.dim, aten.unbind.int, aten.add.int)] == [
        {"Tensor"},
        {"List[Tensor]"},
        {"int"},
    ]


def test_takes_keyword():
    ops = torch.ops.aten.zeros.default, torch.ops.aten.to.device
    assert [private.takes_keyword(op, "device") for op in ops] == [True, False]


def test_unwatched():
    with torch.device("meta"):  # which is a function mode
        with private.unwatched():
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta
