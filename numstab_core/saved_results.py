"""Opens what a user brings: saved results of any kind, alone or among checkpoints."""

import os
from collections.abc import Sequence
from pathlib import Path

from numstab_core.base.damaged import reading_file
from numstab_core.files.sources.grouping import without_companions
from numstab_core.results.run import Run, from_content
from numstab_core.results.storage import container
from numstab_core.training.analysis.recordings import rank_files, read_recording
from numstab_core.training.analysis.trainer_state import is_trainer_state, read_trainer_state


def load(path: str | os.PathLike[str], run: int | None = None) -> Run:
    """Open a .numstab file: saved results, or a recording with all its ranks, also while it is being written.

    A Hugging Face trainer_state.json opens too, as a recording with curves alone. Of a recording that holds several
    runs, `run` picks one, counted from 1. By default it is the latest.
    """
    path = Path(path).expanduser()
    if is_trainer_state(path):
        return read_trainer_state(path)
    with reading_file(path.name):
        content = container.read(path)
        if content.header["kind"] == container.RECORDING:
            return read_recording(path, content, run)
        return from_content(content)


def is_loadable(path: Path) -> bool:
    """Whether the file's name says that `load` can open it."""
    return path.name.lower().endswith(container.SUFFIX) or is_trainer_state(path)


def split_results_and_tensors(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Split files that were given together into saved results and files of tensors.

    A recording is listed once, however many of its ranks' files were given.
    """
    saved = [path for path in paths if is_loadable(path)]
    tensor_files = without_companions([path for path in paths if path not in saved])
    if not saved and not tensor_files:  # the scan will say what is wrong with them
        return [], list(paths)
    by_recording = {frozenset(rank_files(path)): path for path in saved}
    return list(by_recording.values()), tensor_files
