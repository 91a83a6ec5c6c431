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
from numstab_core.results.table import COLUMNS, REAL, from_arrow
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import RunKind
from numstab_core.rules.stored_table import judge_tensors
from numstab_core.rules.stored_tensors import NOT_RUN
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.naming import Label, label_all
from numstab_core.tensors.parallel.chunks import HERE, Compute
from numstab_core.tensors.scanning import lost_updates
from numstab_core.tensors.scanning.state_owners import owners_of
from numstab_core.tensors.scanning.tensor_rows import measure

_EXEMPT = "Below 16 bits, vectors, buffers and optimizer state are not judged, since no tool converts them."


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
    targets, thresholds = parse_targets(formats), Thresholds(max_excess_bits, min_headroom_bits)
    compute = Compute(workers, scheduler)
    opened = open_source(source, ReadOptions(parse_formats(untyped) if untyped else (), progress))
    return scan_source(opened, targets, thresholds, compute, progress)


def scan_source(
    source: Source,
    formats: tuple[Target, ...],
    thresholds: Thresholds,
    compute: Compute = HERE,
    progress: Progress = silent,
) -> Run:
    compute.check(source := without_bookkeeping(source))
    # Over all steps, so that a tensor keeps its position when others come and go.
    labels = label_all(
        {name: t for checkpoint in source.checkpoints for name, t in checkpoint.tensors.items()}.values()
    )
    work = [
        (checkpoint.step, position, checkpoint.tensors[name])
        for checkpoint in source.checkpoints
        for position, name in enumerate(labels)
        if name in checkpoint.tensors
    ]
    measured = measure([tensor for *_, tensor in work], labels, formats, compute, progress)
    owners = {name: own for checkpoint in source.checkpoints for name, own in owners_of(checkpoint, labels).items()}
    labels |= {name: replace(labels[own], role=labels[name].role) for name, own in owners.items()}
    lost = {checkpoint.step: lost_updates.estimate(checkpoint, labels, owners) for checkpoint in source.checkpoints}
    each = measured["position"]
    columns = {name: values.take(each) for name, values in _descriptions(work, labels, owners).items()}
    if any(shares for shares, _ in lost.values()):
        own = [lost[step][0].get((t.name, format.name), {}) for step, _, t in work for format in formats]
        columns |= {name: pa.array([row.get(name) for row in own], REAL) for name in ("lost_updates", "lost_moments")}
    table = from_arrow(pa.table(dict(zip(measured.column_names, measured.columns, strict=True)) | columns))
    skipped = dict.fromkeys((*source.left_out, *(entry for c in source.checkpoints for entry in c.skipped)))
    evidence = _evidence(source, {label.role for label in labels.values()}, any(entry.unread for entry in skipped))
    last = source.checkpoints[-1]
    shares, note = lost[last.step]
    details = ScanDetails(min(group.eps for group in last.groups) if shares else None).as_dict()
    run = Run(RunKind.SCAN, source.label, table, {}, (), f"{evidence} {note}".strip(), tuple(skipped), details=details)
    run = judge_tensors(run, thresholds)
    return replace(run, evidence=f"{run.evidence} {_EXEMPT}") if run.table["exempt"].any() else run


def _descriptions(
    work: list[tuple[int | None, int, Tensor]], labels: dict[str, Label], owners: dict[str, str]
) -> dict[str, pa.Array]:
    """The columns that say which tensor a row is about."""
    steps, positions, tensors = zip(*work, strict=True)
    own = [labels[tensor.name] for tensor in tensors]
    columns: dict[str, Any] = {
        "step": steps,
        "position": positions,
        "name": [tensor.name for tensor in tensors],
        "parameter": [owners.get(tensor.name, "") for tensor in tensors],
        "module": [label.module for label in own],
        "op_type": [label.op_type for label in own],
        "role": [label.role for label in own],
        "op": ["cast"] * len(work),
        "dtype": [tensor.stored_as for tensor in tensors],
        "reference": [tensor.format.name for tensor in tensors],
        "shape": [tensor.shape for tensor in tensors],
        "bytes_before": [tensor.stored_bytes for tensor in tensors],
    }
    return {name: pa.array(values, COLUMNS[name]) for name, values in columns.items()}


def with_formats(run: Run, source: Source, formats: tuple[Target, ...], progress: Progress) -> Run:
    """A scan of `source`, with further formats."""
    table = pd.concat([run.table, scan_source(source, formats, run.thresholds, progress=progress).table])
    return judge_tensors(
        replace(run, table=table.sort_values(["step", "position"], kind="stable", ignore_index=True)), run.thresholds
    )


def _evidence(source: Source, roles: set[str], incomplete: bool) -> str:
    tensors = source.checkpoints[-1].tensors.values()
    steps = f" at each of {len(source.checkpoints)} steps" if len(source.checkpoints) > 1 else ""
    values = counted(sum(tensor.size for tensor in tensors), "value")
    read = f"Read {'' if incomplete else 'all '}{values} of {counted(len(tensors), 'tensor')}{steps}."
    if "activation" in roles:
        scope = "Stored tensors only: no model was run, so other activations were not checked."
    else:
        what = "Weights" if roles <= {"weight", "buffer"} else "Stored tensors"
        scope = f"{what} {NOT_RUN}"
    return " ".join((read, scope, *source.notes))
