"""A 10 GB sharded checkpoint, and 100,000 tensors, each against a tenth. It needs 11 GB in the temporary folder."""

import tempfile
from pathlib import Path

from support.apart import growth_cells, measured
from support.checkpoints import dense, experts
from support.timing import print_table

if __name__ == "__main__":
    rows = []
    for label, make, size in (("10 GB in 10 shards", dense, 10), ("100,000 tensors", experts, 100_000)):
        with tempfile.TemporaryDirectory() as folder:
            paths = [make(Path(folder, str(n)), n) for n in (size // 10, size)]
            for task, statement in (("scan", "ns.scan(path, FORMATS)"), ("compare", "ns.compare(path, path)")):
                rows.append((f"{task}, {label}", *growth_cells(*(measured(statement, path) for path in paths))))
    print_table("Scale", ("bf16", "a tenth", "all", "ratio", "peak for a tenth", "peak for all"), rows)
