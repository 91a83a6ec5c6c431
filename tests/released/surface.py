"""Lists what programs can rely on, a line for each item."""

import dataclasses
import inspect
import json
from pathlib import Path

import msgspec
import torch
import typer

import numstab_core as ns
from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.base.serving import RESULTS_VARIABLE
from numstab_core.cli.main import app
from numstab_core.results.details import DETAILS
from numstab_core.results.schema import SCHEMA
from numstab_core.ui.state import address, choices


def _function(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = getattr(parameter.default, "__name__", repr(parameter.default))
        position = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        if parameter.name != "self":
            yield f"python {name}: {parameter.name}{position}{'' if default == '_empty' else f' = {default}'}"


def _python():
    for name in ns.__all__:
        if not inspect.isclass(item := getattr(ns, name)):
            yield from _function(name, item)
            continue
        if dataclasses.is_dataclass(item):  # a result, which only numstab makes
            yield from (f"python {name}.{field.name}" for field in dataclasses.fields(item))
        else:
            yield from _function(name, item.__init__) if "__init__" in vars(item) else [f"python {name}"]
        for key, member in vars(item).items():
            if (callable(member) or isinstance(member, classmethod)) and not key.startswith("_"):
                yield from _function(f"{name}.{key}", getattr(item, key))
            elif isinstance(member, property) and not key.startswith("_"):
                yield f"python {name}.{key}"


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            default = "" if option.default is None else f" = {option.default}"
            yield f"numstab {name} {' '.join(option.opts)}{default}"


def _keys(prefix, value):
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{prefix}{key}"
        yield from _keys(f"{prefix}{key}.", item[0] if isinstance(item, list) and item else item)


def _reports():
    """The keys of Runs and plans are in the files beside this one."""
    x = torch.ones(2, 1)
    yield from _keys("json gradcheck ", json.loads(ns.check_gradients("x", {"x": x}, {"x": "-upstream"}).to_json()))
    yield from _keys("json check ", json.loads(ns.check_stability(torch.nn.Tanh(), x * 1e7).to_json()))
    yield from (f"json quantize {field.name}" for field in dataclasses.fields(Quantisation))
    yield from (f"json convert {field.name}" for field in dataclasses.fields(Conversion))
    for kind in (ns.PrecisionTracker, ns.TensorTracker):
        yield from (f"setting {kind.__name__} {key} = {value}" for key, value in vars(kind().settings).items())


def _fields(prefix, kind):
    for inner in (
        kind,
        *getattr(kind, "types", ()),
        getattr(kind, "item_type", None),
        getattr(kind, "value_type", None),
    ):
        for field in getattr(inner, "fields", ()):
            yield prefix + field.name
            yield from _fields(f"{prefix}{field.name}.", field.type)


def _details():
    for kind, details in DETAILS.items():
        yield from _fields(f"details {kind} ", msgspec.inspect.type_info(details))


def _dashboard():
    yield from (f"address {key}" for key in (*address._KEYS, choices.TOPIC_KEY))
    yield f"environment {RESULTS_VARIABLE}"


def surface():
    pages = sorted((Path(__file__).parents[2] / "pages").glob("*.py"))
    return [
        *_python(),
        *_commands(),
        *_reports(),
        *_details(),
        *_dashboard(),
        *(f"page /{p.stem}" for p in pages),
        *(f"column {f.name}" for f in SCHEMA),
    ]


if __name__ == "__main__":
    print("\n".join(surface()))
