"""The scan: what each format would do to every tensor of a checkpoint."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, silent
from numstab_core.files.sources.checkpoint import Source, open_source
from numstab_core.files.tensor import ReadOptions, Tensor
from numstab_core.numerics.scaled.targets import Target, parse_formats, parse_targets
from numstab_core.results.details import ScanDetails
from numstab_core.results.run import Run
from numstab_core.results.schema import COLUMNS, REAL
from numstab_core.results.table import from_arrow
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import RunKind
from numstab_core.rules.stored.stored_table import judge_tensors
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.naming import TensorLabel, label_all
from numstab_core.tensors.parallel.chunks import LOCAL_THREADS, ComputeOptions
from numstab_core.tensors.scanning import lost_updates
from numstab_core.tensors.scanning.ruined_slices import slice_findings
from numstab_core.tensors.scanning.state_owners import owners_of
from numstab_core.tensors.scanning.tensor_rows import measure_tensors

_EXEMPT = "Below 16 bits, vectors, buffers and optimizer state are not judged, since no tool converts them."

_ScannedTensor = tuple[int | None, int, Tensor]  # the checkpoint's step, the position in layer order, the tensor


def scan(
    source: Any,
    formats: str | Iterable[str] = ("fp16", "bf16"),
    *,
    max_excess_bits: float = Thresholds.max_excess_bits,
    min_headroom_bits: float = Thresholds.min_headroom_bits,
    untyped: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Run:
    """Measure what casting to each format would do to every floating-point tensor in `source`.

    `source` is a path, a folder or a Hugging Face id; a list of those, such as the checkpoints of one
    run; or a module, or arrays and tensors in a mapping. `untyped` names the format of NumPy files that
    do not record theirs. Raises NumstabError if the source cannot be read.
    """
    targets = parse_targets(formats)
    thresholds = Thresholds(max_excess_bits=max_excess_bits, min_headroom_bits=min_headroom_bits)
    compute = ComputeOptions(workers, scheduler)
    opened = open_source(source, ReadOptions(parse_formats(untyped) if untyped else (), progress))
    return scan_source(opened, targets, thresholds, compute, progress)


def scan_source(
    source: Source,
    formats: tuple[Target, ...],
    thresholds: Thresholds,
    compute: ComputeOptions = LOCAL_THREADS,
    progress: Progress = silent,
) -> Run:
    """Scan a source that is already open: measure each tensor in each format, then judge the table."""
    source = without_bookkeeping(source)
    compute.check(source)
    # Labelled over all steps, so that a tensor keeps its position when others come and go.
    all_tensors = {name: tensor for checkpoint in source.checkpoints for name, tensor in checkpoint.tensors.items()}
    labels = label_all(all_tensors.values())
    scanned = [
        (checkpoint.step, position, checkpoint.tensors[name])
        for checkpoint in source.checkpoints
        for position, name in enumerate(labels)
        if name in checkpoint.tensors
    ]
    measured = measure_tensors([tensor for _, _, tensor in scanned], labels, formats, compute, progress)

    # An optimizer's state takes the module and the op type of the parameter that it belongs to.
    owners: dict[str, str] = {}
    for checkpoint in source.checkpoints:
        owners |= owners_of(checkpoint, labels)
    labels |= {name: replace(labels[owner], role=labels[name].role) for name, owner in owners.items()}
    lost = {checkpoint.step: lost_updates.estimate(checkpoint, labels, owners) for checkpoint in source.checkpoints}

    columns = dict(zip(measured.column_names, measured.columns, strict=True))
    for name, values in _descriptions(scanned, labels, owners).items():
        columns[name] = values.take(measured["position"])
    if any(shares for shares, _ in lost.values()):
        shares_by_step = {step: shares for step, (shares, _) in lost.items()}
        columns |= _lost_update_columns(scanned, formats, shares_by_step)

    skipped = dict.fromkeys(source.left_out)
    for checkpoint in source.checkpoints:
        skipped |= dict.fromkeys(checkpoint.skipped)
    roles: set[str] = {label.role for label in labels.values()}
    evidence = _evidence(source, roles, incomplete=any(entry.unread for entry in skipped))
    last = source.checkpoints[-1]
    last_shares, lost_updates_note = lost[last.step]
    adam_eps = min(group.eps for group in last.groups) if last_shares else None
    table = from_arrow(pa.table(columns))
    row_tensors = [tensor for _, _, tensor in scanned for _ in formats]
    run = Run(
        kind=RunKind.SCAN,
        source=source.label,
        table=table,
        verdicts={},
        findings=tuple(slice_findings(table, row_tensors, compute)),
        evidence=f"{evidence} {lost_updates_note}".strip(),
        skipped=tuple(skipped),
        details=ScanDetails(adam_eps).as_dict(),
    )
    run = judge_tensors(run, thresholds)
    if run.table["exempt"].any():
        return replace(run, evidence=f"{run.evidence} {_EXEMPT}")
    return run


def _lost_update_columns(
    scanned: list[_ScannedTensor],
    formats: tuple[Target, ...],
    shares_by_step: dict[int | None, lost_updates.LostUpdateShares],
) -> dict[str, pa.Array]:
    """Lay out the estimates of lost updates as columns, which are null for a tensor that has none."""
    rows = [
        shares_by_step[step].get((tensor.name, format.name), {}) for step, _, tensor in scanned for format in formats
    ]
    return {column: pa.array([row.get(column) for row in rows], REAL) for column in ("lost_updates", "lost_moments")}


def _descriptions(
    scanned: list[_ScannedTensor], labels: dict[str, TensorLabel], owners: dict[str, str]
) -> dict[str, pa.Array]:
    """The columns that say which tensor a row is about."""
    steps, positions, tensors = zip(*scanned, strict=True)
    tensor_labels = [labels[tensor.name] for tensor in tensors]
    columns: dict[str, Any] = {
        "step": steps,
        "position": positions,
        "name": [tensor.name for tensor in tensors],
        "parameter": [owners.get(tensor.name, "") for tensor in tensors],
        "module": [label.module for label in tensor_labels],
        "op_type": [label.op_type for label in tensor_labels],
        "role": [label.role for label in tensor_labels],
        "op": ["cast"] * len(scanned),
        "dtype": [tensor.stored_as for tensor in tensors],
        "reference": [tensor.format.name for tensor in tensors],
        "shape": [tensor.shape for tensor in tensors],
        "bytes_before": [tensor.stored_bytes for tensor in tensors],
    }
    return {name: pa.array(values, COLUMNS[name]) for name, values in columns.items()}


def with_formats(run: Run, source: Source, formats: tuple[Target, ...], progress: Progress) -> Run:
    """Add further formats to an earlier scan of `source`, and judge it again."""
    added = scan_source(source, formats, run.thresholds, progress=progress)
    table = pd.concat([run.table, added.table]).sort_values(["step", "position"], kind="stable", ignore_index=True)
    return judge_tensors(replace(run, table=table, findings=(*run.findings, *added.findings)), run.thresholds)


def _evidence(source: Source, roles: set[str], incomplete: bool) -> str:
    """Say what the scan read, and what it could not check."""
    tensors = source.checkpoints[-1].tensors.values()
    steps = f" at each of {len(source.checkpoints)} steps" if len(source.checkpoints) > 1 else ""
    values = counted(sum(tensor.size for tensor in tensors), "value")
    read = f"Read {'' if incomplete else 'all '}{values} of {counted(len(tensors), 'tensor')}{steps}."
    if "activation" in roles:
        scope = "Stored tensors only: no model was run, so other activations were not checked."
    else:
        what = "Weights" if roles <= {"weight", "buffer"} else "Stored tensors"
        scope = f"{what} alone say nothing of activations: a model whose weights fit can still overflow as it runs."
    return " ".join((read, scope, *source.notes))
