"""Reads what `pickle.dump` wrote, and the arrays of objects that `np.save` pickles."""

import re

from numstab_core.files.readers.pickled import inert_pickle
from numstab_core.files.readers.pickled.pickled_tensors import tensors_in
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.tensor import Entry, ReadOptions

SUFFIXES = (".pkl", ".pickle")
START = re.compile(rb"\x80[\x02-\x05]")  # protocols 0 and 1 have no mark, and are told by the file's name


def read_first(file: FileRegion, options: ReadOptions) -> tuple[list[Entry], FileRegion]:
    """The tensors of the first pickle, and the rest of the file."""
    pickle = inert_pickle.load(file)
    entries = tensors_in(pickle.root, {}, file, options, with_lists=True)
    return list(entries), file.after(pickle.end)
