"""The layers and parameters of a model that is being recorded: their names, labels and order."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.private import is_dropout, uncompiled
from numstab_core.backends.torch.structure import check_has_shapes, numbered_classes
from numstab_core.base.errors import NumstabError
from numstab_core.engine.ops import op_names
from numstab_core.files.tensor import Tensor as Stored
from numstab_core.files.tensor import flat_range
from numstab_core.numerics.formats import FP32
from numstab_core.tensors.naming import label_all, without_wrappers
from numstab_core.training.recording.stacks import is_deepspeed_engine, is_sharded

_STATISTICS = ("running_mean", "running_var")  # other buffers, such as masks, may rightly be infinite

Patterns = str | Iterable[str] | None


@dataclass(frozen=True, eq=False)
class WatchedTensor:
    """A parameter, a buffer or a module's output, with the labels that its rows get."""

    name: str
    module: str
    layer_class: str
    op_type: str
    position: int
    included: bool  # by the user's filters. What they leave out is still watched for NaN.


class WatchedLayers:
    """All the tensors of a model that the recorder looks at, listed once when recording starts.

    `outputs` is keyed by the module's id. `fingerprint` tells whether an existing recording is of the same model.
    """

    def __init__(self, model: nn.Module, include: Patterns, exclude: Patterns) -> None:
        if not isinstance(model, nn.Module):
            raise NumstabError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        check_has_shapes(model)
        model = _unwrapped(model)
        self.label = type(model).__name__
        self._classes = numbered_classes(model)
        self._include = _as_list(include)
        self._exclude = _as_list(exclude)
        self.count = 0  # of the watched tensors, and so the position of the next

        weights: dict[str, Tensor] = {
            without_wrappers(name): parameter
            for name, parameter in model.named_parameters()
            if parameter.is_floating_point()
        }
        shapes = [(name, tuple(weight.shape)) for name, weight in weights.items()]
        self.fingerprint = hashlib.sha256(repr(shapes).encode()).hexdigest()
        self.parameters = self._watch_weights(weights)
        self._model = model
        self.outputs = self._watch_outputs(model)
        # Moving a model replaces its buffers, so each is kept as its module and attribute.
        self._buffers = [
            (self._watch(name, name.rpartition(".")[0], "norm" if key in _STATISTICS else "other"), module, key)
            for name, module, key in _buffers_in(model)
        ]
        everything = [*(watched for watched, _ in self.parameters), *self.outputs.values()]
        self.left_out = sum(not watched.included for watched in everything)  # by the filters
        if self.left_out == len(everything):
            raise NumstabError(f"The filters leave nothing to record. Names look like {everything[0].name}.")

    def _watch(self, name: str, module: str, op_type: str) -> WatchedTensor:
        """Label one more tensor, and give it the next position."""
        watched = WatchedTensor(
            name=name,
            module=module,
            layer_class=self._classes.get(module.split(".")[0], ""),
            op_type=op_type,
            position=self.count,
            included=(not self._include or _matches(name, self._include)) and not _matches(name, self._exclude),
        )
        self.count += 1
        return watched

    def _watch_weights(self, weights: dict[str, Tensor]) -> list[tuple[WatchedTensor, Tensor]]:
        labels = label_all(
            [
                Stored(name, tuple(weight.shape), FP32, read=partial(flat_range, weight), identity=name)
                for name, weight in weights.items()
            ]
        )
        return [
            (self._watch(name, name.rpartition(".")[0], labels[name].op_type), weight)
            for name, weight in weights.items()
        ]

    def _watch_outputs(self, model: nn.Module) -> dict[int, WatchedTensor]:
        """Label each module's output, with the op type of its first weight, or else of its class."""
        op_types = {watched.module: watched.op_type for watched, _ in reversed(self.parameters)}
        outputs: dict[int, WatchedTensor] = {}
        for name, module in _inside_out(model, ""):
            if id(module) in outputs or isinstance(module, nn.Identity) or is_dropout(module):
                continue
            class_name = type(module).__name__
            by_class = op_names.op_type(class_name.lower(), class_name).replace("elementwise", "other")
            outputs[id(module)] = self._watch(f"{name}.output".lstrip("."), name, op_types.get(name, by_class))
        return outputs

    def follow_replaced_weights(self) -> None:
        """Watch the model's weights as they are now, since a loop may replace some, as `assign=True` does."""
        current = {without_wrappers(name): weight for name, weight in self._model.named_parameters()}
        for index, (watched, weight) in enumerate(self.parameters):
            if not is_sharded(weight):  # FSDP swaps those for whole ones and back
                self.parameters[index] = (watched, current.get(watched.name, weight))

    def buffers(self) -> Iterator[tuple[WatchedTensor, Tensor]]:
        for watched, module, attribute in self._buffers:
            values = getattr(module, attribute, None)
            if isinstance(values, Tensor):
                yield watched, values

    def non_finite_statistics(self) -> Iterator[tuple[WatchedTensor, Tensor]]:
        """Yield the norms' running statistics that are not finite.

        Training does not use them, so its loss does not show it.
        """
        for watched, values in self.buffers():
            if watched.name.endswith(_STATISTICS) and not values.isfinite().all():
                yield watched, values

    def first_and_last_trained(self) -> list[Tensor]:
        trained = [weight for _, weight in self.parameters if weight.requires_grad]
        return [trained[0], trained[-1]] if len(trained) > 1 else trained

    @property
    def device(self) -> torch.device:
        return self.parameters[0][1].device if self.parameters else torch.device("cpu")


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside any layers of torch.compile and data parallelism."""
    model = uncompiled(model)
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) or is_deepspeed_engine(model):
        model = uncompiled(model.get_submodule("module"))
    return model


def _as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def _matches(name: str, patterns: list[str]) -> bool:
    """Whether any pattern matches a part of the name, with * and ? as wildcards."""
    return any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)


def _buffers_in(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the name, the module and the attribute of each floating-point buffer."""
    for name, buffer in model.named_buffers():
        module_name, _dot, attribute = name.rpartition(".")
        if buffer.is_floating_point():
            yield without_wrappers(name), model.get_submodule(module_name), attribute


def _inside_out(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module after its children, which is the order in which their outputs are ready."""
    for key, child in module.named_children():
        yield from _inside_out(child, f"{name}{key}.")
    yield without_wrappers(name).rstrip("."), module
