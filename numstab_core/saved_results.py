"""Opens what a user brings: saved results of any kind, alone or among checkpoints."""

import os
from collections.abc import Sequence
from pathlib import Path

from numstab_core.base.damaged import blaming
from numstab_core.files.sources.grouping import without_companions
from numstab_core.results import container
from numstab_core.results.run import Run, from_content
from numstab_core.training.analysis.recordings import files_of, read_recording
from numstab_core.training.analysis.trainer_state import is_trainer_state, read_trainer_state


def load(path: str | os.PathLike[str], run: int | None = None) -> Run:
    """Open a .numstab file: saved results, or a recording with all its ranks, also while it is being written.

    A Hugging Face trainer_state.json opens too, as a recording with curves alone. Of a recording that holds several
    runs, `run` picks one, counted from 1. By default it is the latest.
    """
    path = Path(path).expanduser()
    if is_trainer_state(path):
        return read_trainer_state(path)
    with blaming(path.name):
        content = container.read(path)
        return (
            read_recording(path, content, run)
            if content.header["kind"] == container.RECORDING
            else from_content(content)
        )


def is_loadable(path: Path) -> bool:
    return path.name.lower().endswith(container.SUFFIX) or is_trainer_state(path)


def sort_files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Files that were given at once: the saved results, one file for all ranks of each, and what holds tensors."""
    saved = [path for path in paths if is_loadable(path)]
    rest = without_companions([path for path in paths if path not in saved])
    return list({frozenset(files_of(path)): path for path in saved}.values()), rest if rest or saved else list(paths)
