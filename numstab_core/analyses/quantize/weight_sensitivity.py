"""What rounding a checkpoint's tensors does to its model's output: estimated for each, and measured for a mix."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from numstab_core.analyses.plan.saved_plan import Measured
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.lazy_tensors import in_memory
from numstab_core.backends.torch.memory import CPU, RunOptions
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.backends.torch.workload import Batch, Workload, forward, fresh, private_model
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress
from numstab_core.engine.evaluate import outcome_of
from numstab_core.engine.precision import rounding_weights
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import Tensor
from numstab_core.models.sources.subject import Subject
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.casting import cast
from numstab_core.results.outcome import SampleCount
from numstab_core.results.vocabulary import Role, Status
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.tradeoffs import Sensitivity
from numstab_core.tensors.naming import role_of

_PROBES = 8
_SPARE_SHARE = 0.05  # for a head that the task does not use, such as BERT's pooler, which is under 1%
_PROBED_POSITIONS = 256  # tokens or patches, of which every activation is kept

WEIGHING = RunOptions(whole_copies=1)


def _fingerprint(shape: Sequence[int], values: NDArray[Any]) -> tuple[tuple[int, ...], bytes]:
    return tuple(shape), hashlib.sha256(np.ascontiguousarray(values, np.float32).data).digest()


def _stored_fingerprint(tensor: Tensor) -> tuple[tuple[int, ...], bytes]:
    return _fingerprint(tensor.shape, tensor.read(0, tensor.size))


def parameter_names(subject: Subject, checkpoint: Checkpoint) -> dict[str, str]:
    """The parameter that each tensor was loaded into. Loaders rename, so they are matched by their values."""
    alike = defaultdict(list)
    for name, parameter in subject.model.named_parameters():
        alike[_fingerprint(parameter.shape, as_array(in_memory(parameter)))].append(name)
    found = {}
    for name, tensor in checkpoint.tensors.items():
        if free := alike[_stored_fingerprint(tensor)]:
            found[name] = next((own for own in free if own.endswith(name) or name.endswith(own)), free[0])
            free.remove(found[name])
    return found


def with_ties(model: torch.nn.Module, formats: Mapping[str, str]) -> dict[str, str]:
    """A stored tensor has its format under each name that the model has for it."""
    by_weight = {model.get_parameter(name): format for name, format in formats.items()}
    return {name: by_weight[own] for name, own in model.named_parameters(remove_duplicate=False) if own in by_weight}


def check_is_its_checkpoint(subject: Subject, checkpoint: Checkpoint) -> None:
    """A run speaks for a checkpoint only if that is, near enough, what was run."""
    found = parameter_names(subject, checkpoint)
    weights = {name: tensor.size for name, tensor in checkpoint.tensors.items() if role_of(tensor) == Role.WEIGHT}
    parameters = {name: parameter.numel() for name, parameter in subject.model.named_parameters()}
    unused = [name for name in weights if name not in found]
    if unused:  # a tied weight is one parameter, but may be stored twice
        loaded = {_stored_fingerprint(checkpoint.tensors[name]) for name in found}
        unused = [name for name in unused if _stored_fingerprint(checkpoint.tensors[name]) not in loaded]
    for names, sizes, problem in (
        (unused, weights, "are not part of the model that its config builds"),
        (sorted(parameters.keys() - found.values()), parameters, "are not in these files as the model has them"),
    ):
        if (share := sum(sizes[name] for name in names) / max(sum(sizes.values()), 1)) > _SPARE_SHARE:
            raise NumstabError(f"{share:.0%} of the weights of {subject.label}, such as {names[0]}, {problem}.")


def _check_usable(is_finite: bool, subject: Subject) -> None:
    subject.check_whole()
    if not is_finite:
        raise NumstabError(
            f"The output of {subject.label} is not finite in fp32, so no tensor's harm can be estimated."
        )


def _groups(subject: Subject) -> list[tuple[Batch, ...]]:
    """The batches, in runs of about as many tokens as one probe goes back through."""
    groups = defaultdict(list)
    for batch, before in zip(subject.batches, accumulate(subject.positions, initial=0), strict=False):
        groups[before // _PROBED_POSITIONS].append(batch)
    return list(map(tuple, groups.values()))


def _probed(subject: Subject, running: Workload, seed: int) -> tuple[SampleCount, Mapping[str, torch.Tensor | None]]:
    with torch.enable_grad():
        outputs = forward(running, CPU)
        _check_usable((scorer := subject.task.scorer(outputs, running.batches)).finite, subject)
        ends = scorer.probe(outputs, seed, kl_alone=scorer.extent.are_logits)
    values, probes = zip(*(end for end in ends if end[0].requires_grad), strict=True)
    names, weights = zip(*running.model.named_parameters(), strict=True)
    return scorer.extent, dict(zip(names, torch.autograd.grad(values, weights, probes, allow_unused=True), strict=True))


def estimate_harms(subject: Subject, checkpoint: Checkpoint, formats: Sequence[str], progress: Progress) -> Sensitivity:
    """The harm of an error e is the sum of (g e)**2, with g the gradient of a random probe of the output."""
    with isolated(CPU):
        model = private_model(subject.model, torch.float32, CPU, defer=False).requires_grad_(True)
        names, groups = parameter_names(subject, checkpoint), _groups(subject)
        parameters: dict[str, torch.Tensor] = dict(model.named_parameters())
        squares: dict[str, torch.Tensor] = {}
        extents = {}
        for seed in range(_PROBES):
            progress(seed / _PROBES / 2, "Finding how much each weight affects the output")
            group = seed * len(groups) // _PROBES
            extents[group], gradients = _probed(subject, fresh(Workload(model, groups[group])), seed)
            for name, gradient in gradients.items():
                if gradient is not None:
                    squares.setdefault(name, torch.zeros_like(gradient)).addcmul_(gradient, gradient, value=1 / _PROBES)
            del gradients
        # A tensor that these inputs never reach, such as an idle expert, is not harmless but unknown.
        reached = {name: own for name, own in names.items() if own in squares and squares[own].any()}
        harms = {}
        for index, (name, own) in enumerate(reached.items()):
            progress(0.5 + index / len(reached) / 2, f"Estimating the harm of {name}")
            weight = parameters[own].detach()
            errors = (torch.from_numpy(cast(weight, format, "saturate")).sub_(weight) for format in formats)
            sums = (float(error.square_().mul_(squares[own]).sum()) for error in errors)
            harms[name] = dict(zip(formats, sums, strict=True))
    extent = sum(extents.values(), SampleCount())
    evidence = [f"Each tensor's harm is estimated from the gradients of {extent}.", *subject.notes]
    if unknown := len(checkpoint.tensors) - len(harms):
        evidence.append(f"No harm could be estimated for {counted(unknown, 'tensor')}, so stored values decide there.")
    return Sensitivity(harms, extent.are_logits, " ".join(evidence))


def measure_mix(subject: Subject, checkpoint: Checkpoint, formats: Mapping[str, str], progress: Progress) -> Measured:
    """The model in fp32, with each tensor rounded to its format, against the model as it is."""
    with isolated(CPU):
        rounded = {own: formats.get(name, KEEP) for name, own in parameter_names(subject, checkpoint).items()}
        progress(0, f"Running {subject.label} with its weights rounded")
        precision = rounding_weights(with_ties(subject.model, {own: to for own, to in rounded.items() if to != KEEP}))
        outcome = outcome_of(TorchRunner(subject, CPU), subject.task, precision)
    _check_usable(outcome.status is not Status.REFERENCE_NOT_FINITE, subject)
    return Measured.of(outcome)
