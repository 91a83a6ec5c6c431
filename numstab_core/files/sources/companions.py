"""Finds what lies beside a model's weights and is needed to load them: configs, tokenizers, templates and code."""

from dataclasses import dataclass
from pathlib import Path

from numstab_core.files.sources import folders, variants
from numstab_core.files.sources.shards import Part

CONFIG = "config.json"
_MARKERS = (CONFIG, "model_index.json", "modules.json", "adapter_config.json", "params.json", "model_config.yaml")


@dataclass(frozen=True)
class Home:
    """The folder that a loader would be pointed at."""

    path: Path
    is_whole: bool  # it was opened as a folder, so that its subfolders belong to it too

    def sort_out(self) -> tuple[list[Path], list[Path]]:
        """Its companions, and everything else except the exports and earlier checkpoints that lie beside a model."""
        paths = folders.walk(self.path) if self.is_whole else self._at_the_top()
        found = {path.relative_to(self.path).as_posix(): path for path in paths}
        choice = variants.choose(found)
        own = [found[name] for name in sorted(found.keys() - {*choice.copies, *choice.earlier})]
        carried = [path for path in own if path.is_file() and is_companion(path)]
        return carried, sorted(set(own) - set(carried))

    def _at_the_top(self) -> list[Path]:
        return [path for path in self.path.iterdir() if is_companion(path) or _is_marked(path)]


def home_of(part: Part) -> Home | None:
    """None for a file that was opened by itself and has no config beside it."""
    folder = part.files[0].parent
    if part.root is None:
        return Home(folder, is_whole=False) if _is_marked(folder) else None
    outermost_first = (path for path in reversed(part.files[0].parents) if path.is_relative_to(part.root))
    return Home(next(filter(_is_marked, outermost_first), folder), is_whole=True)


def is_companion(path: Path) -> bool:
    return variants.is_companion(path.name) and not folders.is_table(path)


def _is_marked(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKERS)
