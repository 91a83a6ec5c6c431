"""Builds the module that a .pt2 file describes."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import free_bytes
from numstab_core.backends.torch.exported.baked_types import Epsilon, TypeRestorer, restore_epsilon
from numstab_core.backends.torch.exported.calls import CallGrouper
from numstab_core.backends.torch.exported.modules import ExportedModel, Program, new_model, new_module
from numstab_core.backends.torch.exported.nodes import GraphReader, Node, Value, values_in
from numstab_core.backends.torch.exported.signature import Signature
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.engine.module_names import lineage
from numstab_core.files import limits
from numstab_core.files import tensor as stored
from numstab_core.files.readers.pytorch.torch_export import ExportArchive, open_archive

_WEIGHT_KINDS = ("parameter", "buffer", "tensor_constant")
_SUPPORTED_SPECS = {
    *_WEIGHT_KINDS,
    "user_input",
    "constant_input",
    "user_output",
    "buffer_mutation",
    "user_input_mutation",
}
_COPY = "torch.ops.aten.copy_.default"


@dataclass(frozen=True)
class Export:
    """A .pt2 file, ready to run."""

    module: ExportedModel
    class_name: str  # of the original, with its Python module
    example: Batch | None  # the inputs that it was exported with
    unknown_types: list[Node]  # the nodes that may or may not follow the model into 16 bits
    assumed_types: list[Node]  # likewise, but where it does no harm to assume that they do
    is_decomposed: bool  # in fp32, which drops every cast from fp32 to the model's type


def read_export(path: Path, label: str) -> Export:
    """Read a .pt2 file without running anything in it. Raises NumstabError if it is damaged, or unsafe to run."""
    with reading_file(path.name):
        return _built(open_archive(path), label)


def _built(archive: ExportArchive, label: str) -> Export:
    described = archive.program["graph_module"]
    specs = described["signature"]
    unsupported = {kind for spec in (*specs["input_specs"], *specs["output_specs"]) for kind in spec} - _SUPPORTED_SPECS
    module_paths = [entry["fqn"] for entry in described["module_call_graph"]]
    reader = GraphReader(label, set(module_paths))
    graph = reader.read(described["graph"])
    if unsupported:
        raise NumstabError(
            f"{label} has a {min(unsupported)[:40]} among its inputs or outputs, which numstab cannot run."
        )

    weights = [
        (kind, content["arg"]["name"], content[f"{kind}_name"])
        for spec in specs["input_specs"]
        for kind, content in spec.items()
        if kind in _WEIGHT_KINDS
    ]
    graph_names = {path: name for _, name, path in weights}
    tensors = _loaded({path: archive.tensors[path] for path in graph_names}, label)
    nodes, outputs = graph.nodes, []
    for spec, result in zip(specs["output_specs"], graph.results, strict=True):
        if "user_output" in spec:
            outputs.append(result)
        elif "buffer_mutation" in spec:
            buffer = Value(graph_names[spec["buffer_mutation"]["buffer_name"]])
            nodes.append(Node(_COPY, torch.ops.aten.copy_.default, {"self": buffer, "src": result}, 2, results=[""]))

    class_name = _class_of_model(described["graph"])
    restorer = TypeRestorer(reader.tensors, graph_names, class_name)
    parameter_types = {tensors[path].dtype for kind, _, path in weights if kind == "parameter"}
    is_in_fp32 = not parameter_types & {torch.float16, torch.bfloat16}
    if is_in_fp32:  # in any other model, whatever is float32 is so on purpose
        restorer.restore(nodes)
    for node in nodes:
        restore_epsilon(node)

    paths_of = defaultdict(list)
    for path, tensor in tensors.items():
        paths_of[id(tensor)].append(path)
    grouper = CallGrouper(reader.tensors, {name: [path, *paths_of[id(tensors[path])]] for _, name, path in weights})
    body = grouper.body_of(nodes, values_in(outputs))
    body.weights |= {name: path for _, name, path in weights}  # which it may also return
    signature = Signature(archive.program, label)
    weight_bytes = sum(tensors[paths[0]].nbytes for paths in paths_of.values())
    model = new_model(class_name, Program(label, signature, body, outputs, weight_bytes))
    _add_modules(model, [*module_paths, *(path.rpartition(".")[0] for path in tensors)], nodes)
    _add_weights(model, {path: kind for kind, _, path in weights}, tensors)
    readable = {name: entry for name, entry in archive.example_inputs.items() if _has_values(entry)}
    return Export(
        module=model.eval(),
        class_name=class_name,
        example=signature.example(_loaded(readable, label)),
        unknown_types=restorer.unknown,
        assumed_types=restorer.assumed,
        is_decomposed=is_in_fp32 and "TRAINING" not in archive.program["verifiers"],
    )


def _class_of_model(graph: dict[str, Any]) -> str:
    stacks = (node["metadata"].get("nn_module_stack", "").partition(";")[0].split(",") for node in graph["nodes"])
    return next((str(stack[2]) for stack in stacks if len(stack) == 3 and not stack[1]), "ExportedModel")


def _has_values(entry: stored.Entry) -> bool:
    return isinstance(entry, stored.Tensor | stored.VerbatimTensor)


def _loaded(entries: Mapping[str, Any], label: str) -> dict[str, Tensor]:
    """Read tensors into memory. Those that are one entry stay one tensor."""
    for name, entry in entries.items():
        if not _has_values(entry):
            raise NumstabError(f"{label} cannot be run, since {name} cannot be read: {entry.reason}.")
    distinct = {id(entry): entry for entry in entries.values()}
    needed = sum(math.prod(entry.shape) * _numpy_dtype(entry).itemsize for entry in distinct.values())
    free = free_bytes(torch.device("cpu"))
    if needed > free / 2:
        raise NumstabError(
            f"{label} holds {size_text(needed)} of tensors, and {size_text(free)} is free. Running it takes twice "
            "their size. A scan of its weights needs almost no memory."
        )
    tensors = {key: _tensor(entry) for key, entry in distinct.items()}
    return {name: tensors[id(entry)] for name, entry in entries.items()}


def _numpy_dtype(entry: stored.Tensor | stored.VerbatimTensor) -> np.dtype[Any]:
    return entry.format.dtype if isinstance(entry, stored.Tensor) else entry.dtype


def _tensor(entry: stored.Tensor | stored.VerbatimTensor) -> Tensor:
    dtype = getattr(torch, _numpy_dtype(entry).name)
    if 0 in entry.shape:
        return torch.zeros(entry.shape, dtype=dtype)
    content = np.require(entry.read(0, math.prod(entry.shape)), requirements=["C", "W"]).view(np.uint8)
    return torch.from_numpy(content).view(dtype).reshape(entry.shape)


def _add_modules(model: ExportedModel, paths: list[str], nodes: list[Node]) -> None:
    """Give the model its tree of modules. The file has the classes only of those that were called."""
    if any(path.count(".") > limits.NESTING for path in paths):
        raise DamagedError("its modules are nested too deeply")
    classes = {scope.path: scope.class_name for node in nodes for scope in node.scopes}
    all_paths = dict.fromkeys(outer for path in paths for outer in reversed(list(lineage(path))) if outer)
    lists = {owner for owner, _, name in (path.rpartition(".") for path in all_paths) if name.isdecimal()}
    for path in all_paths:
        owner, _, name = path.rpartition(".")
        module = nn.ModuleList() if path in lists else nn.Module()
        model.get_submodule(owner).add_module(name, new_module(classes[path], model) if path in classes else module)
    for node in nodes:
        for argument in node.arguments.values():
            if isinstance(argument, Epsilon):
                setattr(model.get_submodule(node.scopes[-1].path), argument.attribute, argument.value)


def _add_weights(model: ExportedModel, kinds: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    """Put each tensor where the original has it. A constant is a plain attribute, which a cast leaves alone."""
    parameters: dict[int, nn.Parameter] = {}
    for path, tensor in tensors.items():
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        if hasattr(module, name):
            raise DamagedError(f"a tensor cannot have the name {path[:100]}")
        if kinds[path] == "parameter":
            parameter = parameters.setdefault(id(tensor), nn.Parameter(tensor, tensor.is_floating_point()))
            module.register_parameter(name, parameter)
        elif kinds[path] == "buffer":
            module.register_buffer(name, tensor)
        else:
            setattr(module, name, tensor)
