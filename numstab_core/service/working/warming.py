"""Compiles the scan's kernels on made-up tensors, so that the first file after installing need not wait for them."""

import numpy as np

from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.verdicts import Thresholds
from numstab_core.service.access import Access
from numstab_core.service.working.checkpoints import SCANNED_AT_ONCE
from numstab_core.tensors.scan import scan_source


def warm_up(_nothing: None, _access: Access, _progress: Progress) -> None:
    """Scan a case for each kernel: a tensor in fp32, a large one in 16 bits, and many small, like ones."""
    values = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    for tensors in (
        {"weight": values},
        {"weight": values.astype(FORMATS["bf16"].dtype)},
        {f"{index}.weight": row.reshape(16, 32) for index, row in enumerate(values[:32])},
    ):
        scan_source(open_source(tensors, ReadOptions()), SCANNED_AT_ONCE, Thresholds())
