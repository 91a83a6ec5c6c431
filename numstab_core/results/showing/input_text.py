"""Finds where a Run quotes its user's inputs, so that what is shared can leave that out."""

from dataclasses import replace

from msgspec import structs

from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run


def has_input_text(run: Run) -> bool:
    return run.kind == TraceDetails.kind and without_input_text(run).details != run.details


def without_input_text(run: Run) -> Run:
    """Remove a Run's prompts, the names of its input files, and any text or picture that the model made from them."""
    if run.kind != TraceDetails.kind:
        return run
    details = structs.replace(TraceDetails.of(run), generated=None)
    if details.data:
        blamed = [structs.replace(batch, label="") for batch in details.data.blamed]
        details = structs.replace(details, data=structs.replace(details.data, blamed=blamed, moved=[]))
    if details.diffusion:
        details = structs.replace(details, diffusion=structs.replace(details.diffusion, pictures=None))
    return replace(run, details=details.as_dict())
