"""Reads what Polygraphy's `--save-outputs` writes: JSON that holds .npy or torch.save files in base64.

Polygraphy's own loader would unpickle the latter with torch.
"""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import replace

from numstab_core.base.damaged import DamagedError
from numstab_core.files import limits
from numstab_core.files.readers.arrays import npy
from numstab_core.files.readers.pytorch import torch_save
from numstab_core.files.storage.mapped import FileRegion, scratch_regions
from numstab_core.files.storage.nesting import prefixed
from numstab_core.files.tensor import Entry, ReadOptions, Tensor

START = re.compile(rb'\W*\{\s*"(?:lst"|polygraphy_class":\s*"RunResults)')


def read(file: FileRegion, options: ReadOptions) -> Iterator[Entry]:
    """Read every saved output. Its name gets its runner and its iteration in front, if there are several."""
    try:
        runners = json.loads(file.whole_content(limits.WHOLE_FILE_BYTES))["lst"]
    except json.JSONDecodeError as error:
        raise DamagedError(f"its JSON breaks off in line {error.lineno:,}") from error
    outputs = []
    for runner, iterations in runners:
        runner_prefix = f"{runner}/" if len(runners) > 1 else ""
        for index, iteration in enumerate(iterations):
            prefix = f"{runner_prefix}{index}/" if len(iterations) > 1 else runner_prefix
            outputs += [(prefix + name, output["values"]) for name, output in iteration["outputs"].items()]
    contents = ([base64.b64decode(values.get("array") or values["tensor"], validate=True)] for _, values in outputs)
    for (name, values), data in zip(outputs, scratch_regions(file.path.name, contents), strict=True):
        entries = npy.read_named(data, options, "") if "array" in values else torch_save.read_nested(data, options)
        for entry in prefixed(name, entries):
            yield replace(entry, role="activation") if isinstance(entry, Tensor) else entry
