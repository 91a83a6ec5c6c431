"""Opens a second diffusers model, which is to run on the first one's inputs."""

from typing import Any

from torch import nn

from numstab_core.backends.torch.diffusion.autoencoder import is_autoencoder
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.diffusion.loading_rules import components_of
from numstab_core.backends.torch.diffusion.pipeline import PipelineModule
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress
from numstab_core.models.sources.diffusion.loading import open_without_inputs
from numstab_core.models.sources.diffusion.recognising import is_for_diffusers
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.results.skipped import Skipped


def open_beside(
    source: ModelSource, reference: DiffusersModel, progress: Progress
) -> tuple[DiffusersModel, tuple[Skipped, ...]]:
    """The candidate, and those of its parts that differ from the reference's and have no part in the single steps."""
    needed = f"{reference.label} is {_kind(reference.module)} of diffusers, so its candidate must be one too."
    if source.script or not is_for_diffusers(source, progress):
        raise NumstabError(needed)
    candidate = open_without_inputs(source, progress).executable
    if _kind(candidate.module) != _kind(reference.module):
        raise NumstabError(f"{needed} {candidate.label} is {_kind(candidate.module)}.")
    expected, given = _other_parts(reference.module), _other_parts(candidate.module)
    reason = "it is not the reference's, and only the sampled pictures show what that does"
    differing = (name for name in expected | given if expected.get(name) != given.get(name))
    return candidate, tuple(Skipped(f"The candidate's {name}", reason, unread=1) for name in differing)


def _kind(model: nn.Module) -> str:
    if isinstance(model, PipelineModule):
        return f"a pipeline ({listed(sorted(components_of(model)))})"
    return "a VAE" if is_autoencoder(model) else "a denoiser"


def _other_parts(model: nn.Module) -> dict[str, Any]:
    """A pipeline's scheduler, tokenizers and settings, as values that can be compared."""
    if not isinstance(model, PipelineModule):
        return {}
    return {name: _comparable(part) for name, part in model.other_arguments().items()}


def _comparable(part: Any) -> Any:
    if hasattr(part, "get_vocab"):
        return part.get_vocab(), part.pad_token, part.model_max_length
    if hasattr(part, "config"):
        settings = {key: value for key, value in part.config.items() if not key.startswith("_")}
        return type(part), settings
    return part
