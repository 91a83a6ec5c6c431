"""The Python file that a fix is handed over as. Names go into it only as string literals."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from numstab_core.numerics.formats import Format

OPENING = '"""Written by numstab.'


@dataclass(frozen=True)
class Keep:
    """What stays in fp32. With nothing, it is a plain cast."""

    kept: frozenset[str] = frozenset()  # with all inside them
    narrowed: frozenset[str] = frozenset()  # those of them whose result is cast back
    widened: frozenset[str] = frozenset()  # their main input alone; for the model itself, all its inputs


@dataclass(frozen=True)
class Rescale:
    power: int  # activations are divided by 2**power
    writers: frozenset[str]  # their weights and biases are divided
    tied_writers: frozenset[str]  # their results are
    readers: frozenset[str]  # their weights are multiplied
    epsilons: frozenset[str]  # norms' attributes, as module.name


_HEAD = """\
{opening} apply(model) takes the fp32 model, changes it to run in {name}, and returns it.\"\"\"

import torch

DTYPE = torch.{dtype}
{constants}

def cast(value, dtype):
    if type(value) in (tuple, list):
        return type(value)(cast(item, dtype) for item in value)
    if type(value) is dict:
        return {{key: cast(item, dtype) for key, item in value.items()}}
    return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value


def cast_inputs(module, dtype):
    module.register_forward_pre_hook(lambda _, args, kwargs: cast((args, kwargs), dtype), with_kwargs=True)
"""
_WIDEN = """

def widen_main_input(_, args, kwargs):
    if args:
        return (cast(args[0], torch.float32), *args[1:]), kwargs
    return args, kwargs | {key: cast(kwargs[key], torch.float32) for key in list(kwargs)[:1]}
"""
_KEEP = """

def apply(model):
    inside_fp32 = {{inner for name in IN_FP32 for inner in model.get_submodule(name).modules()}}
    for name, module in model.named_modules():
        if name in IN_FP32:
            cast_inputs(module, torch.float32)
        elif module not in inside_fp32:
            weights = list(module.parameters(recurse=False))
            for tensor in (*weights, *module.buffers(recurse=False)):
                tensor.data = cast(tensor.data, DTYPE)
            if module is model:
                cast_inputs(module, {input_dtype})
{widen}            elif weights:
                cast_inputs(module, DTYPE)
{narrow}    return model
"""
_KEEP_WIDEN = """\
            elif name in FP32_INPUT:
                module.register_forward_pre_hook(widen_main_input, with_kwargs=True)
"""
_KEEP_NARROW = """\
    for name in CAST_BACK:
        model.get_submodule(name).register_forward_hook(lambda _, args, result: cast(result, DTYPE))
"""
_RESCALE = {
    "WRITERS": """\
        for tensor in model.get_submodule(name).parameters():
            tensor.data = tensor.data / SCALE
""",
    "TIED_WRITERS": """\
        model.get_submodule(name).register_forward_hook(lambda _, args, result: result / SCALE)
""",
    "READERS": """\
        weight = model.get_submodule(name).weight
        weight.data = weight.data * SCALE
""",
    "EPSILONS": """\
        owner, _, attribute = name.rpartition(".")
        norm = model.get_submodule(owner)
        setattr(norm, attribute, getattr(norm, attribute) / SCALE**2)
""",
}


def _names(comment: str, constant: str, names: Collection[str], order: list[str]) -> str:
    listed = "".join(f"    {name!a},\n" for name in order if name in names)
    return f"\n# {comment}\n{constant} = [\n{listed}]\n" if names else ""


def _head(format: Format, constants: str) -> str:
    return _HEAD.format(opening=OPENING, name=format.name, dtype=format.dtype.name, constants=constants)


def _ending(steps: str = "") -> str:
    return f"\n\ndef apply(model):\n{steps}    cast_inputs(model, DTYPE)\n    return model.to(DTYPE)\n"


def keep_code(keep: Keep, format: Format, model: nn.Module) -> str:
    if keep == Keep():
        return _head(format, "") + _ending()
    order, widened = [name for name, _ in model.named_modules()], keep.widened - {""}
    constants = (
        (
            _names("These keep their weights, and do their arithmetic, in fp32.", "IN_FP32", keep.kept, order)
            or "IN_FP32 = []\n"
        )
        + _names("Of those, these hand on their result in DTYPE.", "CAST_BACK", keep.narrowed, order)
        + _names("These get their main input, such as the residual stream, in fp32.", "FP32_INPUT", widened, order)
    )
    body = _KEEP.format(
        input_dtype="torch.float32" if "" in keep.widened else "DTYPE",
        widen=_KEEP_WIDEN * bool(widened),
        narrow=_KEEP_NARROW * bool(keep.narrowed),
    )
    return _head(format, constants) + _WIDEN * bool(widened) + body


def rescale_code(rescale: Rescale, format: Format, model: nn.Module) -> str:
    modules = [name for name, _ in model.named_modules()]
    places = {name: place for place, name in enumerate(modules)}
    epsilons = sorted(rescale.epsilons, key=lambda name: places[name.rpartition(".")[0]])
    groups = {
        "WRITERS": ("These write the activations that are too large.", rescale.writers, modules),
        "TIED_WRITERS": ("So do these, but their weights are shared.", rescale.tied_writers, modules),
        "READERS": ("These read them, and undo the scale.", rescale.readers, modules),
        "EPSILONS": ("A norm undoes it by itself, if its epsilon is scaled too.", rescale.epsilons, epsilons),
    }
    constants = f"SCALE = {2**rescale.power}  # a power of two, so that dividing by it is exact\n"
    constants += "".join(_names(comment, key, names, order) for key, (comment, names, order) in groups.items())
    steps = "".join(f"    for name in {key}:\n{_RESCALE[key]}" for key, (_, names, _) in groups.items() if names)
    return _head(format, constants) + _ending(steps)


def compiled(code: str) -> Callable[[nn.Module], nn.Module]:
    """The `apply` of code from this module, so that what is verified is what is handed over."""
    namespace: dict[str, Any] = {}
    exec(compile(code, "fix.py", "exec"), namespace)  # noqa: S102
    apply: Callable[[nn.Module], nn.Module] = namespace["apply"]
    return apply
