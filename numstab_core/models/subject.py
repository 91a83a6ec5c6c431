"""A model with its inputs, and private copies of both, so that the caller's are never touched."""

import copy
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.models.intercept import Interceptor, map_values
from numstab_core.numerics.errors import NumstabError

# torch's random state and default dtype belong to the process, so models run one at a time.
ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*map_values((self.args, self.kwargs), lambda v: change(v) if isinstance(v, Tensor) else v))


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    batches: tuple[Batch, ...]
    label: str
    notes: tuple[str, ...] = ()  # about the inputs, for the evidence
    tokenizer: Any = None


def subject_of(model: Any, inputs: Any, label: str | None = None) -> Subject:
    """`inputs` is a tensor, a tuple of arguments or a dict of keyword arguments; a list holds several of those."""
    if not isinstance(model, nn.Module):
        raise NumstabError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise NumstabError("TorchScript hides its ops. Pass the module as it was before scripting.")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise NumstabError("The model has parameters on the meta device. Load its weights first.")
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise NumstabError("The model needs inputs: a tensor, a tuple of arguments or a dict of keyword arguments.")
    batches = tuple(
        Batch((), dict(batch)) if isinstance(batch, Mapping) else Batch(batch if type(batch) is tuple else (batch,), {})
        for batch in (inputs if isinstance(inputs, list) else [inputs])
    )
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    return Subject(model, batches, label or type(model).__name__)


def from_script(reference: str) -> Subject:
    """Run `file.py:function`, which returns `(module, inputs)`. The dashboard never calls this."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    specification = importlib.util.spec_from_file_location(f"numstab_model_{path.stem}", path)
    if not path.is_file() or specification is None or specification.loader is None:
        raise NumstabError(f"{file} does not exist.")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    sys.path.insert(0, str(path.parent.resolve()))  # for the modules beside it, as when it is run
    try:
        with seeded(torch.device("cpu")):
            specification.loader.exec_module(module)
            built = getattr(module, name)()
    except Exception as error:
        raise NumstabError(f"{reference} could not build the model: {one_line(error)}") from error
    finally:
        sys.path.remove(str(path.parent.resolve()))
    if not isinstance(built, tuple) or len(built) != 2:
        raise NumstabError(f"{reference} must return (module, inputs), not {type(built).__name__}.")
    return subject_of(built[0], built[1], f"{path.name}:{name}")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"


def copied(
    model: nn.Module, change: Callable[[Tensor], Tensor], parameters: Callable[[Tensor], Tensor] | None = None
) -> nn.Module:
    """A deep copy whose parameters and buffers go through `change`, or the former through `parameters`. Ties hold."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm leaves behind; deepcopy refuses them
                memo[id(value)] = value.detach().clone()
    memo |= {id(buffer): change(buffer.detach()) for buffer in model.buffers()}
    memo |= {id(p): nn.Parameter((parameters or change)(p.detach()), p.requires_grad) for p in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise NumstabError(
            f"The model cannot be copied, and numstab only works on copies: {one_line(error)}"
        ) from error


def converter(dtype: torch.dtype, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Copies a tensor to the device; a floating-point one also to the dtype."""
    return lambda tensor: tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def fresh(subject: Subject) -> Subject:
    """A copy for one run. Its buffers and inputs are its own; parameters are shared with `subject`, itself a copy."""
    model = copied(subject.model, torch.clone, lambda parameter: parameter)
    return Subject(model, tuple(batch.mapped(torch.clone) for batch in subject.batches), subject.label)


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """The same random numbers for every run, and the caller's own back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        generator_of(device).manual_seed(0)
        yield


def forward(subject: Subject, device: torch.device, interceptor: Interceptor | None = None) -> list[Any]:
    """Each batch's output."""
    with seeded(device), interceptor.watching(subject.model) if interceptor else nullcontext():
        return [subject.model(*batch.args, **batch.kwargs) for batch in subject.batches]
