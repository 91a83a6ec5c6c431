"""Opens saved results of any kind."""

import os
from pathlib import Path

from numstab_core.base.damaged import blaming
from numstab_core.base.errors import NumstabError
from numstab_core.results import container
from numstab_core.results.run import Run, from_batches
from numstab_core.training.analysis.recordings import files_of, recording_run
from numstab_core.training.analysis.trainer_state import is_trainer_state, read_trainer_state


def load(path: str | os.PathLike[str]) -> Run:
    """Open a .numstab file: saved results, or a recording with all its ranks, also while it is being written.

    A Hugging Face trainer_state.json opens too, as a recording with curves alone.
    """
    path = Path(path).expanduser()
    if is_trainer_state(path):
        return read_trainer_state(path)
    with blaming(path.name):
        batches = list(container.batches(path))
        header = batches[0].header
        if header["kind"] != container.RECORDING:
            return from_batches(batches)
        ranks = {header["rank"]: batches}
        for file in files_of(path)[1:]:
            found = list(container.batches(file))
            if found[0].header.get("model") != header["model"]:
                raise NumstabError(f"{file.name} and {path.name} are not recordings of the same model.")
            ranks[found[0].header["rank"]] = found
        return recording_run(header, dict(sorted(ranks.items())))


def is_loadable(path: Path) -> bool:
    return path.name.lower().endswith(container.SUFFIX) or is_trainer_state(path)
