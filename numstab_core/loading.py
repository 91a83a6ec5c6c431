"""Opens what a user brings: saved results of any kind, alone or among checkpoints."""

import os
from collections.abc import Sequence
from pathlib import Path

from numstab_core.base.damaged import blaming
from numstab_core.files.sources.checkpoint import Source
from numstab_core.files.sources.grouping import open_in_groups, without_companions
from numstab_core.files.tensor import ReadOptions
from numstab_core.results import container
from numstab_core.results.run import Run, from_content
from numstab_core.training.analysis.recordings import files_of, read_recording
from numstab_core.training.analysis.trainer_state import is_trainer_state, read_trainer_state


def load(path: str | os.PathLike[str]) -> Run:
    """Open a .numstab file: saved results, or a recording with all its ranks, also while it is being written.

    A Hugging Face trainer_state.json opens too, as a recording with curves alone.
    """
    path = Path(path).expanduser()
    if is_trainer_state(path):
        return read_trainer_state(path)
    with blaming(path.name):
        content = container.read(path)
        return read_recording(path, content) if content.header["kind"] == container.RECORDING else from_content(content)


def is_loadable(path: Path) -> bool:
    return path.name.lower().endswith(container.SUFFIX) or is_trainer_state(path)


def open_files(paths: Sequence[Path], options: ReadOptions) -> tuple[list[Run], list[Source]]:
    """Files that were given at once: the saved results among them, and the sources that the rest make up."""
    saved = [path for path in paths if is_loadable(path)]
    runs = [load(path) for path in {frozenset(files_of(path)): path for path in saved}.values()]  # all ranks are one
    rest = without_companions([path for path in paths if path not in saved])
    return runs, list(open_in_groups(rest or paths, options)) if rest or not saved else []
