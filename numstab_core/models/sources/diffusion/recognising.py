"""Tells whether a model is one of diffusers', without loading that library or fetching any weights."""

from pathlib import Path

from numstab_core.backends.torch.diffusion.loading_rules import is_from_diffusers
from numstab_core.base.progress import Progress
from numstab_core.files.sources import hub
from numstab_core.files.sources.companions import diffusers_class_in
from numstab_core.models.sources.model_source import ModelSource


def is_for_diffusers(source: ModelSource, progress: Progress) -> bool:
    """Whether it is a pipeline or one of its components: in memory, in a folder or on the Hub."""
    if not source.places:
        return is_from_diffusers(source.module)
    place = source.places[0]
    folder = place if isinstance(place, Path) else hub.download(place, progress, "config").path
    return diffusers_class_in(folder) is not None
