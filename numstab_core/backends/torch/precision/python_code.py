"""Writes a Precision as the Python file that a fix is handed over as. Names go into it only as string literals."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from numstab_core.engine.code_checksum import with_checksum
from numstab_core.engine.precision import CODE_OPENING, FixSubject, Precision, Rescale
from numstab_core.numerics.formats import FP32

# The pieces of the file. Those with fields in braces go through str.format.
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
_REFUSE_NARROW_INPUTS = """

def refuse_narrow_inputs(_, args, kwargs):
    for value in (*args, *kwargs.values()):
        if type(value) in (tuple, list, dict):
            refuse_narrow_inputs(_, value.values() if type(value) is dict else value, {})
        elif torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16):
            raise TypeError("This fix needs its inputs in fp32, as 16 bits lose what it keeps. Do not cast them.")
"""
_OWN_OPS = """

def called_by(module):
    for child in module.children():
        yield from called_by(child) if isinstance(child, (torch.nn.ModuleList, torch.nn.ModuleDict)) else [child]


def lend_wide_matrices(module, _):
    own = module.named_parameters(recurse=False)
    vars(module).update({name: cast(weight, torch.float32) for name, weight in own if weight.dim() > 1})


def take_back_wide_matrices(module, *_):
    for name, _ in module.named_parameters(recurse=False):
        vars(module).pop(name, None)


def widen_own_ops(module, wide):
    cast_inputs(module, torch.float32)
    module.register_forward_pre_hook(lend_wide_matrices)
    module.register_forward_hook(take_back_wide_matrices, always_call=True)
    for weight in module.parameters(recurse=False):
        weight.data = cast(weight.data, DTYPE) if weight.dim() > 1 else weight.data
    for child in called_by(module):
        if list(child.parameters()) and child not in wide:
            cast_inputs(child, DTYPE)
        child.register_forward_hook(lambda _, args, result: cast(result, torch.float32))
"""
_KEEP_OWN_OPS = """\
        elif name in FP32_OPS:
            widen_own_ops(module, [model.get_submodule(other) for other in {wide}])
"""
_REFUSE_SAVING = """

def refuse_saving(*_):
    if not (torch.jit.is_tracing() or torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export()):
        raise RuntimeError("This fix is not all in the weights. Save the original, and apply it after each load.")
"""
_CAST = """

def {function}(model):
{steps}    cast_inputs(model, DTYPE)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        cast_inputs(model.get_encoder(), DTYPE)  # generate() calls it directly
    return {cast}
"""
_KEEP = """

def {function}(model):
    inside_fp32 = {{inner for name in IN_FP32 for inner in model.get_submodule(name).modules()}}
    for name, module in model.named_modules():
        if name in IN_FP32:
            cast_inputs(module, torch.float32)
{own_ops}        elif module not in inside_fp32:
            weights = list(module.parameters(recurse=False))
            for tensor in (*weights, *module.buffers(recurse=False)):
                tensor.data = cast(tensor.data, DTYPE)
            if module is model:
                cast_inputs(module, {input_dtype})
{widen}            elif weights:
                cast_inputs(module, DTYPE)
{narrow}{refuse}    return model
"""
_KEEP_WIDEN = """\
            elif name in FP32_INPUT:
                module.register_forward_pre_hook(widen_main_input, with_kwargs=True)
"""
_KEEP_NARROW = """\
    for name in CAST_BACK:
        model.get_submodule(name).register_forward_hook(lambda _, args, result: cast(result, DTYPE))
"""
_KEEP_REFUSE = """\
    model.register_forward_pre_hook(refuse_narrow_inputs, with_kwargs=True, prepend=True)
"""
_FOR_DIFFUSERS = """

def apply(model):
    module = model
    if not isinstance(model, torch.nn.Module):  # a pipeline
        components = model.components.items()
        module = torch.nn.ModuleDict({name: part for name, part in components if isinstance(part, torch.nn.Module)})
    for part in apply_to_module(module).modules():
        if getattr(getattr(part, "config", None), "force_upcast", False):
            part.register_to_config(force_upcast=False)  # or a pipeline would take its VAE back to fp32
    return model
"""
_FOR_A_FUNCTION = """

def apply(function):
    if isinstance(function, torch.nn.Module):
        return apply_to_module(function)
    import inspect

    if inspect.ismethod(function):
        held = {"self": function.__self__}
    else:
        variables = inspect.getclosurevars(function) if inspect.isfunction(function) else ({}, {})
        held = {**variables[1], **variables[0]}
    module = torch.nn.Module()
    held = {f"{name}_" if hasattr(module, name) else name: value for name, value in held.items()}
    for name, value in held.items():
        if isinstance(value, (torch.nn.Module, torch.nn.Parameter)):
            setattr(module, name, value)
        elif torch.is_tensor(value):
            module.register_buffer(name, value)
    module.forward = function
    for name, buffer in apply_to_module(module).named_buffers(recurse=False):
        held[name].data = buffer
    return module
"""
_APPLY_TO: dict[str, str] = {FixSubject.DIFFUSERS: _FOR_DIFFUSERS, FixSubject.FUNCTION: _FOR_A_FUNCTION}
_RESCALE = {
    "WRITERS": """\
        for tensor in set(model.get_submodule(name).parameters()) - divided:
            tensor.data = tensor.data / SCALE
            divided.add(tensor)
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
    "SETTINGS": """\
        setattr(model.config, name, getattr(model.config, name) / SCALE**2)
""",
}


def python_code(precision: Precision) -> str:
    """The text of a file with `apply(model) -> model`, which takes the fp32 model and applies this precision.

    Each module may be in fp32 or in the format.
    """
    if precision.rescale:
        constants, body = _rescaling_code(precision, precision.rescale)
    elif precision.modules.keys() - {""} or precision.modules[""].inputs != precision.format:
        constants, body = _keeping_code(precision)
    else:
        constants, body = "", _casting_body(precision)
    body += _APPLY_TO.get(precision.applied_to, "")
    format = precision.narrow
    head = _HEAD.format(opening=CODE_OPENING, name=format.name, dtype=format.dtype.name, constants=constants)
    return with_checksum(head + body)


def _list_constant(comment: str, constant: str, names: Sequence[str]) -> str:
    """The code of a commented list of names. Empty if there are none."""
    listed = "".join(f"    {name!a},\n" for name in names)
    return f"\n# {comment}\n{constant} = [\n{listed}]\n" if names else ""


def _main_function(precision: Precision) -> str:
    return "apply_to_module" if precision.applied_to in _APPLY_TO else "apply"


def _casting_body(precision: Precision, steps: str = "") -> str:
    # diffusers' own `to` warns of any cast.
    cast = "torch.nn.Module.to(model, DTYPE)" if precision.applied_to == FixSubject.DIFFUSERS else "model.to(DTYPE)"
    return _CAST.format(function=_main_function(precision), steps=steps, cast=cast)


def _keeping_code(precision: Precision) -> tuple[str, str]:
    """The constants and the functions of a fix that keeps some modules in fp32."""
    modules = precision.modules.items()
    kept = [name for name, formats in modules if formats.weights == FP32.name]
    narrowed = [name for name, formats in modules if formats.result == precision.format]
    widened = [name for name, formats in modules if formats.main_input == FP32.name]
    own_ops = [name for name, formats in modules if formats.own_ops]

    constants = "IN_FP32 = []\n"
    if kept:
        constants = _list_constant("These keep their weights, and do their arithmetic, in fp32.", "IN_FP32", kept)
    constants += _list_constant(
        "These do the ops of their own forward in fp32. Their layers and stored matrices are in DTYPE.",
        "FP32_OPS",
        own_ops,
    )
    constants += _list_constant("Of those, these hand on their result in DTYPE.", "CAST_BACK", narrowed)
    constants += _list_constant(
        "These get their main input, such as the residual stream, in fp32.", "FP32_INPUT", widened
    )

    functions = _WIDEN if widened else ""
    if own_ops:
        functions += _OWN_OPS
    if precision.needs_fp32_inputs:
        functions += _REFUSE_NARROW_INPUTS
    wide_lists = "IN_FP32 + FP32_OPS + FP32_INPUT" if widened else "IN_FP32 + FP32_OPS"
    functions += _KEEP.format(
        function=_main_function(precision),
        input_dtype="torch.float32" if precision.needs_fp32_inputs else "DTYPE",
        own_ops=_KEEP_OWN_OPS.format(wide=wide_lists) if own_ops else "",
        widen=_KEEP_WIDEN if widened else "",
        narrow=_KEEP_NARROW if narrowed else "",
        refuse=_KEEP_REFUSE if precision.needs_fp32_inputs else "",
    )
    return constants, functions


def _rescaling_code(precision: Precision, rescale: Rescale) -> tuple[str, str]:
    """The constants and the functions of a fix that scales activations down."""
    groups = {
        "WRITERS": ("These write the activations that are too large.", rescale.writers),
        "TIED_WRITERS": ("So do these, but their weights are shared.", rescale.tied_writers),
        "READERS": ("These read them, and undo the scale.", rescale.readers),
        "EPSILONS": ("A norm undoes it by itself, if its epsilon is scaled too.", rescale.epsilons),
        "SETTINGS": ("The config has those epsilons, so that save_pretrained keeps the fix.", rescale.settings),
    }
    constants = f"SCALE = {2**rescale.power}  # a power of two, so that dividing by it is exact\n"
    constants += "".join(_list_constant(comment, key, names) for key, (comment, names) in groups.items())
    steps = "".join(f"    for name in {key}:\n{_RESCALE[key]}" for key, (_, names) in groups.items() if names)
    if rescale.survives_saving:
        return constants, _casting_body(precision, f"    divided = set()\n{steps}")
    steps = f"    divided = set()\n{steps}    model.register_state_dict_pre_hook(refuse_saving)\n"
    return constants, _REFUSE_SAVING + _casting_body(precision, steps)


def compile_fix(code: str) -> Callable[[nn.Module], nn.Module]:
    """Run the text of a fix, and return its `apply`. Pass only code from `python_code`, never any other."""
    namespace: dict[str, Any] = {}
    exec(compile(code, "fix.py", "exec"), namespace)  # noqa: S102
    apply: Callable[[nn.Module], nn.Module] = namespace["apply"]
    return apply
