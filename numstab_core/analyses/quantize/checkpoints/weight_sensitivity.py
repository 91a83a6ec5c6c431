"""What rounding a checkpoint's tensors does to its model's output: estimated for each, and measured for a mix."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from numstab_core.analyses.quantize.checkpoints.parameter_matching import parameter_names, with_ties
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.workload import Batch, Workload, forward, fresh, private_model
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import measure
from numstab_core.engine.precision import rounding_weights
from numstab_core.engine.quantising.sensitivity import WeightSensitivity
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.casting import cast
from numstab_core.results.outputs.outcome import OutputFigures, SampleCount
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Status
from numstab_core.rules.outputs import main_figures
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.tradeoffs import Sensitivity

_PROBES = 8
_PROBED_POSITIONS = 256  # tokens or patches, of which every activation is kept
HARM_RUN_OPTIONS = RunOptions(whole_copies=1)


def estimate_harms(
    model: LoadedModel, checkpoint: Checkpoint, formats: Sequence[str], progress: Progress
) -> Sensitivity:
    """Estimate what rounding each stored tensor to each format, and nothing else, would do to the output."""
    with isolated(CPU):
        module = private_model(model.module, torch.float32, CPU).requires_grad_(True)
        sensitivities, extent = _sensitivities(model, module, stage_progress(progress, 0, 0.5))
        # A tensor that these inputs never reach, such as an idle expert, is not harmless but unknown.
        names = parameter_names(model.module, checkpoint)
        reached = {stored: name for stored, name in names.items() if sensitivities[name].total}
        harms = {}
        for index, (stored_name, name) in enumerate(reached.items()):
            progress(0.5 + 0.5 * index / len(reached), f"Estimating the harm of {stored_name}")
            weight = module.get_parameter(name).detach()
            harms[stored_name] = {
                format: sensitivities[name].harm_of(torch.from_numpy(cast(weight, format, "saturate")).sub_(weight))
                for format in formats
            }
    evidence = [f"Each tensor's harm is estimated from the gradients of {extent}.", *model.notes]
    unknown = len(checkpoint.tensors) - len(harms)
    if unknown:
        evidence.append(f"No harm could be estimated for {counted(unknown, 'tensor')}, so stored values decide there.")
    return Sensitivity(harms, extent.are_logits, " ".join(evidence), model.has_made_up_inputs)


def measure_mix(
    model: LoadedModel, checkpoint: Checkpoint, formats: Mapping[str, str], progress: Progress
) -> OutputFigures:
    """Run the model in fp32 with each stored tensor rounded to its format, against the model as it is."""
    with isolated(CPU):
        names = parameter_names(model.module, checkpoint)
        rounded = {name: formats[stored] for stored, name in names.items() if formats.get(stored, KEEP) != KEEP}
        progress(0, f"Running {model.label} with its weights rounded")
        candidate = model.executable.under(rounding_weights(with_ties(model.module, rounded)))
        outcome = measure(model.executable, candidate, model.task, model.batches)
    _check_usable(outcome.status is not Status.REFERENCE_NOT_FINITE, model)
    return main_figures(outcome, Thresholds())


def _sensitivities(
    model: LoadedModel, module: nn.Module, progress: Progress
) -> tuple[dict[str, WeightSensitivity], SampleCount]:
    """Each parameter's sensitivity, from probes that are spread over the batches, and how much output they covered."""
    groups = _batch_groups(model)
    sensitivities = {name: WeightSensitivity() for name, _ in module.named_parameters()}
    extents = {}
    for seed in range(_PROBES):
        progress(seed / _PROBES, "Finding how much each weight affects the output")
        group = seed * len(groups) // _PROBES
        extents[group] = _add_probe(model, fresh(Workload(module, groups[group])), seed, sensitivities)
    return sensitivities, sum(extents.values(), SampleCount())


def _batch_groups(model: LoadedModel) -> list[tuple[Batch, ...]]:
    """The batches, in runs of about as many tokens as one probe goes back through."""
    groups = defaultdict(list)
    positions_before = 0
    for batch in model.batches:
        groups[positions_before // _PROBED_POSITIONS].append(batch)
        positions_before += model.task.size_of(batch)
    return [tuple(group) for group in groups.values()]


def _add_probe(
    model: LoadedModel, workload: Workload, seed: int, sensitivities: Mapping[str, WeightSensitivity]
) -> SampleCount:
    """Send one probe back from the workload's outputs, and add each parameter's gradient to its sensitivity."""
    with torch.enable_grad():
        outputs = forward(workload, CPU)
        scorer = model.task.scorer(outputs, workload.batches)
        _check_usable(scorer.finite, model)
        probed = scorer.probe(outputs, seed, kl_alone=scorer.extent.are_logits)
    values, probes = zip(*((value, probe) for value, probe in probed if value.requires_grad), strict=True)
    names, weights = zip(*workload.model.named_parameters(), strict=True)
    for name, gradient in zip(names, torch.autograd.grad(values, weights, probes, allow_unused=True), strict=True):
        if gradient is not None:
            sensitivities[name].add(gradient, share=1 / _PROBES)
    return scorer.extent


def _check_usable(is_finite: bool, model: LoadedModel) -> None:
    model.check_whole()
    if not is_finite:
        raise NumstabError(f"The output of {model.label} is not finite in fp32, so no tensor's harm can be estimated.")
