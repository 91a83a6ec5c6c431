"""Says which device a finding is about, where a CPU and a GPU round its op differently."""

from dataclasses import replace
from enum import Enum, auto

from numstab_core.results.verdicts import Finding


class Kernel(Enum):
    """Whose result an op was given, where the devices differ. It is the one that is further from the exact result."""

    CPU = auto()
    CUDA = auto()
    CUDA_PARTIAL_SUMS = auto()  # of a matrix product that is computed in parts


def with_device_note(finding: Finding, kernel: Kernel | None) -> Finding:
    """Add to a finding about an op which device it holds for. One that needs no fix is left as it is."""
    if kernel is None or not finding.is_serious:
        return finding
    if kernel is Kernel.CPU:
        note = "That is on a CPU, whose kernel for this op rounds more than a GPU's."
        advice = "If the model will run only on a GPU, check it there with --device cuda."
    elif kernel is Kernel.CUDA:
        note = "That is on a GPU, whose kernel for this op rounds more than a CPU's."
        advice = "If the model will run only on a CPU, check it with --device cpu."
    else:
        note = f"That is on a GPU, which may round a product's partial sums to {finding.format}."
        switch = f"torch.backends.cuda.matmul.allow_{finding.format}_reduced_precision_reduction"
        advice = f"Or, to forbid that rounding, set {switch} to False."
    return replace(finding, message=f"{finding.message} {note}", advice=f"{finding.advice} {advice}")
