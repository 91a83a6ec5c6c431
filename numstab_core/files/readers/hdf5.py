"""Reads the datasets of an HDF5 file, such as Keras weights, through h5py. No link to another file is followed."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.extras import import_extra
from numstab_core.files.readers.leftovers import FEWEST_NUMBERS
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.storage.slices import Slices, read_in_slices
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, lazy_entry, unread_tensor, unread_type
from numstab_core.numerics.arrays import DTYPES, UNMEASURED_DTYPES
from numstab_core.results.skipped import Skipped

MAGIC = b"\x89HDF\r\n\x1a\n"
KERAS_MEMBER = "model.weights.h5"  # of a .keras archive
_ELSEWHERE = "its values lie in another file, which is never followed"


def _library() -> Any:
    return import_extra("h5py", "hdf5", "Reading HDF5")


def is_hdf5(file: FileRegion) -> bool:
    """Whether the file has HDF5's signature. A user block may come first, of 512 bytes or a higher power of two."""
    starts = (0, *(2**power for power in range(9, file.size.bit_length())))
    return any(file.read(start, start + len(MAGIC)) == MAGIC for start in starts)


def read(file: FileRegion) -> Iterator[Entry]:
    h5py = _library()
    links: list[tuple[str, Any]] = []
    entries: list[Entry] = []
    try:
        with h5py.File(file.stream()) as root:
            root.visititems_links(lambda path, link: links.append((path, link)))
            entries += _attributes("", root)
            for path, link in links:
                name = path.replace("/", ".")
                if isinstance(link, h5py.ExternalLink):
                    entries.append(Skipped(name, _ELSEWHERE, unread=1))  # how many it has is not known here
                elif isinstance(link, h5py.SoftLink):
                    entries.append(Skipped(name, f"a link to {link.path}, which is counted there"))
                else:
                    item = root[path]
                    if isinstance(item, h5py.Dataset):
                        entries.append(_entry(file, path, item))
                    entries += _attributes(f"{name}.", item)
    except (OSError, SystemError) as error:
        raise DamagedError(str(error)) from error
    return within_view_limit(entries, file.size, file.path.name)


def _attributes(prefix: str, owner: Any) -> Iterator[Skipped]:
    """List the attributes that are long enough to be data, which are not read."""
    for key in owner.attrs:
        attribute = owner.attrs.get_id(key)
        count = math.prod(attribute.shape or ())
        if attribute.dtype.kind in "fc" and count >= FEWEST_NUMBERS:
            yield Skipped(f"{prefix}{key}", "an attribute; save it as a dataset to scan it", unread=count)


def _entry(file: FileRegion, path: str, dataset: Any) -> Entry:
    name = path.replace("/", ".")
    shape = dataset.shape
    type_name = "str" if _library().check_string_dtype(dataset.dtype) else dataset.dtype.name
    if dataset.is_virtual or dataset.external:
        return unread_tensor(name, _ELSEWHERE, type_name, dataset.size)
    is_bf16 = dataset.dtype.itemsize == 2 and str(dataset.attrs.get("dtype")) == "bfloat16"  # as Keras marks it
    dtype = (DTYPES | UNMEASURED_DTYPES).get("bfloat16" if is_bf16 else type_name)
    if dtype is None or shape is None:
        return unread_type(name, type_name, dataset.size or 0)
    offset = dataset.id.get_offset()
    if offset is not None and dataset.id.get_storage_size() == dataset.nbytes:
        return stored_tensor(
            name, file.part(offset, dataset.nbytes), dtype, shape, big_endian=not dataset.dtype.isnative
        )
    return lazy_entry(
        name, shape, dtype, partial(read_in_slices, shape, partial(_read, file, path, dtype)), (file, path)
    )


def _read(file: FileRegion, path: str, dtype: np.dtype[Any], slices: Slices) -> NDArray[Any]:
    """Read a block of a dataset that is stored in chunks, which may be compressed."""
    with reading_file(file.path.name), _library().File(file.stream()) as root:
        values = np.asarray(root[path][slices])
    return values.astype(values.dtype.newbyteorder("="), copy=False).view(dtype)
