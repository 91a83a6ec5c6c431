"""The scan's measures of any tensors in any formats, as the columns of a Run's table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from numstab_core.base.progress import Progress, stage_progress
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.kernels.channels import find_outliers
from numstab_core.numerics.masks import infinities_are_mask
from numstab_core.numerics.measures import cast_measures, value_measures
from numstab_core.numerics.scaled.targets import Target, bytes_in
from numstab_core.numerics.summary import Summary
from numstab_core.results.table import pack_table, with_all_columns
from numstab_core.tensors.naming import TensorLabel
from numstab_core.tensors.parallel import chunks
from numstab_core.tensors.parallel.chunks import ComputeOptions, reduce_chunks
from numstab_core.tensors.scanning.chunk_summary import needs_peak, peak_chunk, summarise_chunk
from numstab_core.tensors.scanning.stacks import measure_stack, stacks_of


def measure_tensors(
    tensors: Sequence[Tensor],
    labels: dict[str, TensorLabel],
    formats: tuple[Target, ...],
    compute: ComputeOptions,
    progress: Progress,
) -> pa.Table:
    """Measure each tensor in each format: small ones in stacks, and the rest chunk by chunk.

    The table has, for each tensor in turn, a row for each format. `position` is the tensor's index in `tensors`.
    """
    stacks = stacks_of(tensors)
    stacked_share = sum(stack.size for stack in stacks) / sum(tensor.size for tensor in tensors)
    stack_tables = reduce_chunks(
        stacks, partial(measure_stack, formats), stage_progress(progress, 0, stacked_share), compute
    )
    tables = [with_all_columns(pa.concat_tables(chain.from_iterable(stack_tables)))] if stacks else []

    is_unmeasured = np.ones(len(tensors), bool)
    for table in tables:
        is_unmeasured[table["position"].to_numpy()] = False
    positions = np.flatnonzero(is_unmeasured).tolist()
    progress = stage_progress(progress, stacked_share, 1)
    remaining = _with_peaks([tensors[position] for position in positions], formats, compute, progress)
    summaries = reduce_chunks(remaining, partial(summarise_chunk, formats), progress, compute)
    rows = (
        row | {"position": position}
        for position, tensor, summary in zip(positions, remaining, summaries, strict=True)
        for row in _rows(tensor, labels[tensor.name], summary, formats)
    )
    return pa.concat_tables([*tables, pack_table(rows)]).sort_by("position")  # which keeps the order of the formats


def _with_peaks(
    tensors: list[Tensor], formats: tuple[Target, ...], compute: ComputeOptions, progress: Progress
) -> list[Tensor]:
    """Find the peak of each large tensor whose scale depends on it, in a first pass."""
    chosen = [
        index
        for index, tensor in enumerate(tensors)
        if tensor.nbytes > chunks.CHUNK_BYTES and needs_peak(tensor, formats)
    ]
    peaks = dict(
        zip(chosen, reduce_chunks([tensors[index] for index in chosen], peak_chunk, progress, compute), strict=True)
    )
    return [
        replace(tensor, peak=peaks[index].value) if index in peaks else tensor for index, tensor in enumerate(tensors)
    ]


def _rows(
    tensor: Tensor, label: TensorLabel, summary: Summary, formats: tuple[Target, ...]
) -> Iterator[dict[str, Any]]:
    values = summary.values
    (ratio,), (channel,) = find_outliers(summary.row_peaks[None], summary.column_peaks[None])
    shared = value_measures(values) | {
        "is_mask": infinities_are_mask(values, tensor.name, label.role, label.op_type),
        "outlier_ratio": ratio,
        "outlier_channel": channel,
    }
    for format, damage in zip(formats, summary.damage, strict=True):
        cast = {"format": format.name, "bytes_after": bytes_in(format, tensor.shape)}
        yield shared | cast | cast_measures(values, damage, tensor.format, format, tensor.shape)
