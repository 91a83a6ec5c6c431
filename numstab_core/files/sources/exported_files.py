"""Finds the .pt2 file that a path, a folder or an upload stands for."""

from collections.abc import Sequence
from pathlib import Path

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.files.sources.grouping import LOADED_NAMES
from numstab_core.files.sources.onnx_files import is_graph

HOW_TO_EXPORT = """\
program = torch.export.export(model, (x,))
torch.export.save(program, "model.pt2")"""


def export_in(locations: Sequence[Path | str]) -> Path | None:
    """The .pt2 file among these files, or in this folder. None if there is none, or another kind of model beside it."""
    files = [location for location in locations if isinstance(location, Path)]
    if len(files) == 1 and files[0].is_dir():
        files = sorted(files[0].iterdir())
    if any(file.name in LOADED_NAMES or is_graph(file) for file in files):
        return None
    exports = [file for file in files if file.suffix.lower() == ".pt2" and not file.is_dir()]
    if len(exports) > 1:
        names = listed(file.name for file in exports[:6])
        raise NumstabError(f"There are several exported models: {names}. Give the one that you mean.")
    return exports[0] if exports else None
