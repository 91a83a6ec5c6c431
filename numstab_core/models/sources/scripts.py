"""Builds a model by running the user's own Python file."""

import importlib.util
import sys
from pathlib import Path

import torch

from numstab_core.backends.torch.isolation import seeded
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.models.sources.loaded_model import LoadedModel, from_module


def from_script(reference: str) -> LoadedModel:
    """Run `file.py:function`, which returns `(module, inputs)`. The dashboard never calls this."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    specification = importlib.util.spec_from_file_location(f"numstab_model_{path.stem}", path)
    if not path.is_file() or specification is None or specification.loader is None:
        raise NumstabError(f"{file} does not exist.")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    sys.path.insert(0, str(path.parent.resolve()))  # for the modules beside it, as when it is run
    try:
        with seeded(torch.device("cpu")):
            specification.loader.exec_module(module)
            built = getattr(module, name)()
    except Exception as error:
        raise NumstabError(f"{reference} could not build the model: {one_line(error)}") from error
    finally:
        sys.path.remove(str(path.parent.resolve()))
    if not isinstance(built, tuple) or len(built) != 2:
        raise NumstabError(f"{reference} must return (module, inputs), not {type(built).__name__}.")
    return from_module(built[0], built[1], f"{path.name}:{name}")
