"""What a source may ask of the machine. Each limit lies well above real checkpoints; see docs/files.md."""

from numstab_core.base.errors import NumstabError

HEADER_BYTES = 100_000_000  # of a safetensors header (its own limit), a shard index or a checkpoint's pickle
WHOLE_FILE_BYTES = 2**31  # of ONNX (its own limit) and Polygraphy files, which are parsed in memory
TEXT_BYTES = 128_000_000
TEXT_CELLS = 5_000_000
TENSORS = 1_000_000
NESTING = 100
FOLDER_DEPTH = 8
RANK = 64  # NumPy's own limit
UNPACKED_BYTES = 64 * 2**30
SAME_NAMES = 100  # members of an archive under one name

# Containers can be referred to more often than there are tensors: sixty pairs of pairs make 2**60 names.
NAMES_PER_TENSOR = 8
NAMES_ALLOWANCE = 20_000

# Views can claim more than is stored: `expand` makes 10**12 elements out of one.
CLAIMED_PER_STORED_BYTE = 16
CLAIMED_ALLOWANCE = 4 * 2**30

# For one run of a graph from an .onnx or a .pt2 file.
GRAPH_SECONDS = 120.0  # in its nodes, and as long again for each gigabyte of weights
GRAPH_MEMORY_SHARE = 0.3  # of what is free. Measuring a result takes copies of it outside this.


def check_count(entries: int, source: str) -> None:
    """Raise NumstabError if a source has more tensors or files than the limit."""
    if entries > TENSORS:
        raise NumstabError(f"{source} has more tensors or files than the limit of {TENSORS:,}.")
