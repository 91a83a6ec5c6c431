"""From what a user names as the candidate to a model that can be run beside the reference."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from numstab_core.analyses.diff.diff_options import WAYS
from numstab_core.analyses.diff.sides import Side, as_it_is
from numstab_core.backends.torch.pairing import execution_modes
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import as_place, locate, open_layout, place_label
from numstab_core.files.sources.grouping import model_folder
from numstab_core.files.sources.onnx_files import graph_in
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.sources.open_model import from_script, is_script
from numstab_core.models.sources.subject import GraphSubject, Subject, subject_of
from numstab_core.numerics.formats import MODEL_FORMATS, Format
from numstab_core.numerics.scaled.targets import Scaled
from numstab_core.results.run import Skipped


class GraphFile(NamedTuple):
    path: Path
    label: str


@dataclass(frozen=True)
class Candidate:
    side: Side
    label: str
    quantised_in: Sequence[str] = ()
    formats: Mapping[str, Scaled] = field(default_factory=dict)  # the nearest to that, for each quantised weight
    unread: tuple[Skipped, ...] = ()
    note: str = ""

    @property
    def format(self) -> str:
        """What its verdict is filed under."""
        return self.quantised_in[0] if self.quantised_in else self.side.precision.format

    def in_format(self, format: Format | None) -> "Candidate":
        if format is None:
            return self
        side = self.side.in_format(format) if format.name in MODEL_FORMATS else self.side.widened()
        return replace(self, side=replace(side, precision=replace(side.precision, layers=self.side.precision.layers)))


def itself_as_candidate(subject: Subject, reference: Side, itself: str | None) -> Candidate:
    """For another attention kernel, this sets the reference's to eager."""
    side = as_it_is(
        reference.model,
        {"batched": execution_modes.batched, "cached": execution_modes.cached}.get(
            itself or "", execution_modes.plainly
        ),
    )
    if itself == "attention":
        if not is_pretrained(subject.model):
            raise NumstabError("Only a Hugging Face model has attention kernels to choose from.")
        for model, kernel in ((reference.model, "eager"), (side.model, "sdpa")):
            _use_kernel(model, kernel, subject.label)
    return Candidate(side, f"{subject.label} {WAYS.get(itself or '', '')}".strip())


def _use_kernel(model: Any, kernel: str, label: str) -> None:
    try:
        model.set_attn_implementation(kernel)
    except ValueError as error:
        raise NumstabError(f"{label} cannot be run with {kernel} attention, so it has only one kernel.") from error
    if model.config._attn_implementation != kernel:
        raise NumstabError(f"{label} cannot change its attention kernel to {kernel}.")


def candidate_from(given: Any, subject: Subject | GraphSubject, progress: Progress) -> Candidate | GraphFile:
    """A module, `file.py:function`, a model's id or folder, a graph, or other weights for the reference."""
    if isinstance(given, str | os.PathLike) and not is_script(given):
        return stored_candidate([place := as_place(given)], place_label(place), subject, progress)
    own = from_script(str(given)) if isinstance(given, str | os.PathLike) else subject_of(given, ())
    return Candidate(as_it_is(own.model), own.label)


def stored_candidate(
    places: Sequence[Path | str], label: str, subject: Subject | GraphSubject, progress: Progress
) -> Candidate | GraphFile:
    if path := graph_in(places, progress):
        return GraphFile(path, label)
    from numstab_core.models.sources import (
        pretrained,  # transformers is slow to import
        quantised_checkpoints,  # transformers is slow to import
    )

    paths, layout = locate(places, progress)
    folder = next(filter(None, map(model_folder, (*paths, *(path.parent for path in paths if len(paths) > 1)))), None)
    like = subject.model if isinstance(subject, Subject) else None
    if folder is None and not (like is not None and is_pretrained(like)):
        raise NumstabError(
            f"{label} has no config.json, and the reference is not a Hugging Face model whose config could be used."
        )
    source = open_layout(label, layout, ReadOptions(progress=progress))
    progress(0, f"Loading {label}")
    unused = "tokenizer or processor was" if folder else "settings and tokenizer were"
    note = f"The candidate's own {unused} neither used nor checked."
    with pretrained.explaining(f"{label} cannot be built"):
        if folder and not any(tensor.quantised for tensor in source.checkpoints[-1].tensors.values()):
            quantised_checkpoints.check_has_all(loaded := pretrained.loaded_from(folder, label), like, label)
            return Candidate(as_it_is(loaded.model), label, note=note)
        decoded = quantised_checkpoints.decoded_model(source, folder, like)
    side = as_it_is(decoded.model)
    side = replace(side, precision=replace(side.precision, layers=decoded.inputs))
    return Candidate(side, label, decoded.formats, decoded.nearest, decoded.unread, note)
