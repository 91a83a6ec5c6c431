"""A GGUF model in several files, as llama-gguf-split writes it. llama.cpp takes the name of one for all of them."""

import re
from collections.abc import Sequence
from pathlib import Path

_PART = re.compile(r"(?P<model>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")


def with_other_parts(paths: Sequence[Path]) -> list[Path]:
    """The paths, where one part of a split file stands for all its parts that lie beside it, in their order."""
    whole: list[Path] = []
    for path in paths:
        part = _PART.fullmatch(path.name)
        if part is None or not path.is_file():
            whole.append(path)
            continue
        names = (f"{part['model']}-{number:05}-of-{part['count']}.gguf" for number in range(1, int(part["count"]) + 1))
        whole += filter(Path.is_file, map(path.with_name, names))
    return list(dict.fromkeys(whole))
