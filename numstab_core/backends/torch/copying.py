"""Copies a model with the functions that it holds, so that a copy's hooks and lambdas refer to the copy."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import is_not
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from numstab_core.base.errors import NumstabError, one_line

_Copies = dict[int, Any]  # by the id of the original, as deepcopy keeps them
_FUNCTIONS = (FunctionType, MethodType, partial)


def copy_of(model: nn.Module, replacements: _Copies | None = None) -> nn.Module:
    """A deep copy of the model, or NumstabError. `replacements` stand in for the objects with those ids."""
    copies: _Copies = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm leaves behind; deepcopy refuses them
                copies[id(value)] = value.detach().clone()
    copies |= replacements or {}
    try:
        own = copy.deepcopy(model, copies)
    except Exception as error:  # copying runs the model's own code, which may raise anything
        raise NumstabError(
            f"The model cannot be copied, and numstab only works on copies: {one_line(error)}"
        ) from error
    for module in own.modules():
        _redirect_functions_in(vars(module), copies)
    return own


def _redirect_functions_in(attributes: dict[str, Any], copies: _Copies) -> None:
    """Redirects a module's own functions, and those in its lists and dicts, where its hooks are."""
    containers = (value for value in attributes.values() if isinstance(value, dict | list) and value)
    for container in (attributes, *containers):
        for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
            if isinstance(value, _FUNCTIONS):
                container[key] = _redirected(value, copies)  # type: ignore[index]


def _redirected(value: Any, copies: _Copies) -> Any:
    """The copy of a part of the model, or a function that refers to such copies. deepcopy shares all functions."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        return MethodType(_redirected(value.__func__, copies), _redirected(value.__self__, copies))
    if isinstance(value, partial) and _redirected(value.func, copies) is not value.func:
        return partial(_redirected(value.func, copies), *value.args, **value.keywords)
    if not isinstance(value, FunctionType):
        return value
    copies[id(value)] = value  # for one that refers to itself
    variables = variables_of(value)
    is_reached = {name: name in value.__code__.co_freevars or id(old) in copies for name, old in variables.items()}
    new = {name: _redirected(variables[name], copies) for name in variables if is_reached[name]}
    changed = {name: part for name, part in new.items() if part is not variables[name]}
    defaults = tuple(_redirected(default, copies) for default in value.__defaults__ or ())
    if changed or any(map(is_not, defaults, value.__defaults__ or ())):
        copies[id(value)] = with_variables(value, changed)
        copies[id(value)].__defaults__ = defaults
    return copies[id(value)]


def variables_of(function: Callable[..., Any]) -> dict[str, Any]:
    """What a function's free and global names stand for."""
    with suppress(TypeError, ValueError):  # it is not written in Python, or a variable has no value yet
        variables = inspect.getclosurevars(function)
        return {**variables.globals, **variables.nonlocals}
    return {}


def with_variables(function: Any, values: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a function in which these of its free and global names have other values."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells)
    names = function.__globals__ | values if values.keys() - set(code.co_freevars) else function.__globals__
    new = FunctionType(code, names, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__, new.__dict__ = function.__kwdefaults__, dict(vars(function))
    return new
