"""The layers and parameters of a model that is being recorded: their names, labels and order."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.private import is_dropout, uncompiled
from numstab_core.backends.torch.structure import check_has_shapes, numbered_classes
from numstab_core.base.errors import NumstabError
from numstab_core.engine import op_names
from numstab_core.files.tensor import Tensor as Stored
from numstab_core.files.tensor import flat_range
from numstab_core.numerics.formats import FP32
from numstab_core.tensors.comparing.matching import without_wrappers
from numstab_core.tensors.naming import label_all

AVERAGE_NAME = re.compile(r"(?<![a-z])(ema|shadow|averaged?)(?![a-z])")
_STATISTICS = ("running_mean", "running_var")  # other buffers, such as masks, may rightly be infinite

Patterns = str | Iterable[str] | None


@dataclass(frozen=True)
class Place:
    """A parameter, or a module's output."""

    name: str
    module: str
    layer_class: str
    op_type: str
    position: int
    wanted: bool  # by the filters. What they leave out is still watched for NaN.


class Layers:
    def __init__(self, model: nn.Module, include: Patterns, exclude: Patterns) -> None:
        if not isinstance(model, nn.Module):
            raise NumstabError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        check_has_shapes(model)
        while isinstance(model := uncompiled(model), nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        self.label, classes = type(model).__name__, numbered_classes(model)
        included, excluded = ([p] if isinstance(p, str) else list(p or ()) for p in (include, exclude))

        def place(name: str, module: str, op_type: str, position: int) -> Place:
            wanted = (not included or _matches(name, included)) and not _matches(name, excluded)
            return Place(name, module, classes.get(module.split(".")[0], ""), op_type, position, wanted)

        named: dict[str, Tensor] = {
            without_wrappers(n): p for n, p in model.named_parameters() if p.is_floating_point()
        }
        self.fingerprint = hashlib.sha256(repr([(n, tuple(p.shape)) for n, p in named.items()]).encode()).hexdigest()
        buffers = ((without_wrappers(n), b) for n, b in model.named_buffers() if b.is_floating_point())
        named |= {name: buffer for name, buffer in buffers if AVERAGE_NAME.search(name)}
        labels = label_all(
            [Stored(name, tuple(p.shape), FP32, partial(flat_range, p), name) for name, p in named.items()]
        )
        self.parameters = [
            (place(name, name.rpartition(".")[0], labels[name].op_type, position), parameter)
            for position, (name, parameter) in enumerate(named.items())
        ]
        types = {found.module: found.op_type for found, _ in reversed(self.parameters)}
        self.outputs: dict[int, Place] = {}  # by the module's id
        for name, module in _inside_out(model, ""):
            if id(module) not in self.outputs and not isinstance(module, nn.Identity) and not is_dropout(module):
                kind, position = type(module).__name__, len(named) + len(self.outputs)
                by_class = op_names.op_type(kind.lower(), kind).replace("elementwise", "other")
                self.outputs[id(module)] = place(
                    f"{name}.output".lstrip("."), name, types.get(name, by_class), position
                )
        self._statistics = [
            (place(name, module, "norm", len(named) + len(self.outputs) + position), holder, key)
            for position, (name, module, holder, key) in enumerate(_statistics_in(model))
        ]
        self.count = len(named) + len(self.outputs) + len(self._statistics)
        places = [*(found for found, _ in self.parameters), *self.outputs.values()]
        if not any(found.wanted for found in places):
            raise NumstabError(f"The filters leave nothing to record. Names look like {places[0].name}.")

    def spoilt_statistics(self) -> Iterator[tuple[Place, Tensor]]:
        """A norm's running statistics that are not finite. Training does not use them, so its loss does not show it."""
        for place, holder, key in self._statistics:
            if not (values := getattr(holder, key)).isfinite().all():
                yield place, values

    def first_and_last_trained(self) -> list[Tensor]:
        trained = [weight for _, weight in self.parameters if weight.requires_grad]
        return trained[:1] + trained[1:][-1:]

    @property
    def device(self) -> torch.device:
        return self.parameters[0][1].device if self.parameters else torch.device("cpu")


def _matches(name: str, patterns: list[str]) -> bool:
    """A pattern is any part of a name, with * and ? as wildcards."""
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def _statistics_in(model: nn.Module) -> Iterator[tuple[str, str, nn.Module, str]]:
    """The name of each, and its module's. Moving a model replaces its buffers, so they are found by module and key."""
    for name in dict(model.named_buffers()):
        module, _, key = name.rpartition(".")
        if key in _STATISTICS:
            yield without_wrappers(name), without_wrappers(name).rpartition(".")[0], model.get_submodule(module), key


def _inside_out(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Each module after its children, which is the order in which their outputs are ready."""
    for key, child in module.named_children():
        yield from _inside_out(child, f"{name}{key}.")
    yield without_wrappers(name).rstrip("."), module
