"""Counts how much of a run's matmul work is outside the narrow format."""

from collections import Counter
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.execution import op_names
from numstab_core.execution.precision import Precision


class WorkCounter(UnderPrecision):
    def __init__(self, precision: Precision, device: torch.device) -> None:
        super().__init__(precision, device)
        self._work: Counter[torch.dtype] = Counter()  # floating-point operations

    @property
    def wide_share(self) -> float:
        return (self._work.total() - self._work[self.narrow]) / max(self._work.total(), 1)

    def handle(self, call: Call) -> Any:
        if call.op not in op_names.MATMUL_LIKE or not call.operands:
            return super().handle(call)
        with FlopCounterMode(display=False) as counter:
            result = super().handle(call)
        self._work[call.operands[0].dtype] += counter.get_total_flops() or _uncounted_work(call)
        return result


def _uncounted_work(call: Call) -> int:
    """torch has no count for fused attention and recurrent layers on a CPU."""
    first, *others = call.operands
    if call.op in op_names.ATTENTION:
        return 4 * first.numel() * others[0].shape[-2]
    return 2 * first.shape[:-1].numel() * sum(weight.numel() for weight in others if weight.dim() == 2)
