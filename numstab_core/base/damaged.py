"""Turns whatever goes wrong with a file's content into one message that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from safetensors import SafetensorError

from numstab_core.base.errors import NumstabError

# Readers unpack structures that the file supplies, so one of the wrong form raises any of these.
_WRONG_FORM = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError
_LIBRARIES_ERRORS = pa.ArrowException, SafetensorError


class DamagedError(Exception):
    """A file contradicts its own format. `reading_file` adds the file's name."""


@contextmanager
def reading_file(name: str) -> Iterator[None]:
    """Turn any error that a file's content causes within the block into a NumstabError that names the file."""
    try:
        yield
    except NumstabError:
        raise
    except (DamagedError, OSError, *_WRONG_FORM, *_LIBRARIES_ERRORS) as error:
        if isinstance(error, OSError) and error.errno:
            raise NumstabError(f"{name} cannot be read: {error.strerror}.") from error
        cause = error if isinstance(error, DamagedError) else "its structure is not what its format prescribes"
        raise NumstabError(f"{name} is cut off or damaged: {cause}. Copy or download it again.") from error
