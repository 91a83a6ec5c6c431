"""The ops whose CUDA kernels keep a running total in the op's own type, replayed on a CPU.

It is read from torch's source, and `make test-gpu` holds it to a GPU. index_put, put, index_reduce and segment_reduce
need no replay, since a CPU's kernels for them round after each term too.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call

_SCANS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cumsum": torch.add,
    "cumprod": torch.mul,
    "logcumsumexp": torch.logaddexp,
}
_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "prod": "prod", "multiply": "prod"}  # by torch's words


def keeps_a_running_total(call: Call) -> bool:
    """Whether CUDA would round the call's total after each term."""
    return call.op in _SCANS or _reduction_of(call) is not None


def result_on_cuda(call: Call, on_cpu: Tensor) -> Tensor:
    """The values that CUDA gives for a call that keeps a running total. `on_cpu` is what a CPU gave for it."""
    if not on_cpu.dim():
        return on_cpu
    if call.op in _SCANS:
        return _scanned(call, on_cpu.dtype)
    return _scattered(call) if call.argument(2, "index").numel() else on_cpu


def _reduction_of(call: Call) -> str | None:
    """How a scattering op combines its terms: "sum", "mean" or "prod". None for any other op or way."""
    if call.op in ("index_add", "scatter_add"):
        return "sum"
    if call.op in ("scatter", "scatter_reduce"):
        return _REDUCTIONS.get(call.argument(4, "reduce"))
    return None


def _scanned(call: Call, dtype: torch.dtype) -> Tensor:
    """A scan as CUDA rounds it: in sequence along any axis but the last, and as a tree along that."""
    combine = _SCANS[call.op]
    x = call.argument(0, "input").to(dtype)
    axis = call.argument(1, "dim", call.kwargs.get("axis"))
    totals: Tensor = x.movedim(axis, 0).clone()
    if axis % x.dim() < x.dim() - 1 and x.numel() > x.shape[axis]:
        for index in range(1, len(totals)):
            totals[index] = combine(totals[index], totals[index - 1])
        return totals.movedim(0, axis)
    indices = torch.arange(len(totals))
    step = 1
    while step < len(totals):
        upper = indices[indices & step > 0]
        totals[upper] = combine(totals[upper], totals[upper // step * step - 1])
        step *= 2
    return totals.movedim(0, axis)


def _scattered(call: Call) -> Tensor:
    """A scattered sum, mean or product as CUDA's atomic operations round it. A mean's count is such a sum too."""
    start: Tensor = call.argument(0, "input")
    totals = start.flatten().clone()
    targets, terms = _targets_and_terms(call, start)
    reduction = _reduction_of(call)
    includes_start = call.kwargs.get("include_self", True)
    if reduction == "prod":
        with warnings.catch_warnings(action="ignore"):  # that index_reduce is in beta
            return totals.index_reduce(0, targets, terms, "prod", include_self=includes_start).view(start.shape)
    if not includes_start:
        totals[targets] = 0
    totals.index_put_((targets,), terms, accumulate=True)
    if reduction == "mean":
        counts = torch.full_like(totals, includes_start)
        counts.index_put_((targets,), torch.ones_like(terms), accumulate=True)
        totals /= counts.clamp_min(1)
    return totals.view(start.shape)


def _targets_and_terms(call: Call, start: Tensor) -> tuple[Tensor, Tensor]:
    """A scattering op's terms in one row, and for each the position in the flattened result that it goes to."""
    axis = call.argument(1, "dim")
    index = call.argument(2, "index").long()
    positions = torch.arange(start.numel()).view(start.shape)
    if call.op == "index_add":
        terms = call.argument(3, "source") * call.kwargs.get("alpha", 1)
        return positions.index_select(axis, index.flatten()).flatten(), terms.flatten()
    source = call.argument(3, "src", call.kwargs.get("value"))
    if isinstance(source, Tensor):
        terms = source[tuple(slice(size) for size in index.shape)]
    else:
        terms = start.new_full(index.shape, source)
    return positions.gather(axis, index).flatten(), terms.flatten()
