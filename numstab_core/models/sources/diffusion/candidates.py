"""Opens a second diffusers model, which is to run on the first one's inputs."""

from torch import nn

from numstab_core.backends.torch.diffusion.autoencoder import is_autoencoder
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.diffusion.loading_rules import components_of, is_from_diffusers
from numstab_core.backends.torch.diffusion.pipeline import PipelineModule
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress
from numstab_core.files.sources.companions import diffusers_class_in
from numstab_core.models.sources.diffusion.loading import OpenedModel, open_without_inputs
from numstab_core.models.sources.model_source import ModelSource, fetched


def open_beside(source: ModelSource, reference: DiffusersModel, progress: Progress) -> OpenedModel:
    """Raises NumstabError unless the candidate is of the reference's kind."""
    needed = f"{reference.label} is {_kind(reference.module)} of diffusers, so its candidate must be one too."
    if not _is_for_diffusers(source, progress):
        raise NumstabError(needed)
    candidate = open_without_inputs(source, progress)
    kind = _kind(candidate.executable.module)
    if kind != _kind(reference.module):
        raise NumstabError(f"{needed} {candidate.executable.label} is {kind}.")
    return candidate


def _is_for_diffusers(source: ModelSource, progress: Progress) -> bool:
    """Whether it is a pipeline or one of its components. No weights are fetched to tell."""
    if not source.places:
        return is_from_diffusers(source.module)
    return diffusers_class_in(fetched(source.places[0], "config", progress)) is not None


def _kind(model: nn.Module) -> str:
    if isinstance(model, PipelineModule):
        return f"a pipeline ({listed(sorted(components_of(model)))})"
    return "a VAE" if is_autoencoder(model) else "a denoiser"
