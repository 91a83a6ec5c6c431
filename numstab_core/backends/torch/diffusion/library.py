"""The diffusers package, which is an extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.base.extras import check_versions, import_extra


@cache
def library() -> Any:
    """The diffusers package. Raises NumstabError if it is not installed, or is too old."""
    diffusers = import_extra("diffusers", "diffusers", "Running a diffusers model")
    check_versions("Running a diffusers model", "diffusers", "transformers")
    return diffusers


@contextmanager
def diffusers_silenced() -> Iterator[None]:
    """Hides the warnings of diffusers and of transformers for a while."""
    logging = library().logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with transformers_silenced():
            yield
    finally:
        logging.set_verbosity(verbosity)
