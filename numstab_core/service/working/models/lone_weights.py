"""Makes a model of weights that came without a config, with the config and tokenizer of one that the user names."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace as with_fields

from numstab_core.analyses.convert.cast_choice import only_checkpoint
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.exporters.safetensors_files import write_tensors
from numstab_core.files.sources import hub, loader_files
from numstab_core.files.sources.companions import CONFIG
from numstab_core.files.writers.destination import OutputFile
from numstab_core.results.vocabulary import Role
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer
from numstab_core.service.requests import OpenRequest, PutInModel, SourceSpec
from numstab_core.service.working.checkpoints import open_files
from numstab_core.service.working.sources import allowed_place, open_source_spec
from numstab_core.tensors.converting.chunk_cast import TensorCast
from numstab_core.tensors.naming import role_of

# The keys that trainers, DDP and torch.compile put in front of all of a model's own names.
_WRAPPER = re.compile(r"(?:\w*state_dict|model_state|model|module|net|_orig_mod)\.")
_LONGEST_NAME = 60  # of the folder, which results are called by


def put_in_model(request: PutInModel, access: Access, progress: Progress) -> Answer:
    """Write the weights and the named model's settings into one folder, and open that as if it had been uploaded."""
    name = re.sub(r"[^\w .-]+", "-", request.subject.label).strip(". ")[:_LONGEST_NAME] or "model"
    folder = access.uploads / request.destination.folder / name
    folder.mkdir()
    _copy_settings(request.model, folder, access, progress)
    _write_weights(request.subject, folder, access, stage_progress(progress, 0, 0.5))
    names = tuple(sorted(f"{name}/{path.name}" for path in folder.iterdir()))
    upload = with_fields(request.destination, names=names, label=name, is_folder=True)
    return open_files(OpenRequest(SourceSpec(upload=upload)), access, stage_progress(progress, 0.5, 1))


def _copy_settings(model: SourceSpec, folder: Path, access: Access, progress: Progress) -> None:
    place = allowed_place(model, access)
    home = place if isinstance(place, Path) else hub.download(place, progress, "config").path
    if home.name == CONFIG:
        home = home.parent
        access.check(model.location, home.iterdir())
    if not (home / CONFIG).is_file():
        raise NumstabError(f"{model.label} has no {CONFIG}, so it does not say which model the weights are for.")
    for path in loader_files.settings_and_vocabularies(home):
        if path.parent == home and loader_files.stays_inside(path, home):
            shutil.copyfile(path, folder / path.name)


def _write_weights(weights: SourceSpec, folder: Path, access: Access, progress: Progress) -> None:
    """Write the checkpoint's tensors as they are, without any optimizer's state, where a loader looks for them."""
    (source,) = open_source_spec(weights, access, progress).sources.values()
    checkpoint = only_checkpoint(source)
    floats = checkpoint.tensors | checkpoint.ties
    casts = {name: TensorCast(tensor, None) for name, tensor in floats.items() if role_of(tensor) != Role.OPTIMIZER}
    prefix = _wrapping_of(casts)
    casts |= {name: TensorCast(tensor, None) for name, tensor in checkpoint.verbatim.items() if name.startswith(prefix)}
    names = {name: name.removeprefix(prefix) for name in casts}
    write_tensors(folder, [OutputFile(Path("model.safetensors"), names, metadata={}, parts=())], casts, progress)


def _wrapping_of(names: Collection[str]) -> str:
    """The wrappers' keys that all these names begin with, such as "state_dict.module."."""
    first = next(iter(names), "")
    prefix = ""
    while True:
        wrapper = _WRAPPER.match(first, len(prefix))
        if not wrapper or not all(name.startswith(first[: wrapper.end()]) for name in names):
            return prefix
        prefix = first[: wrapper.end()]
