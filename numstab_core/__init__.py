"""numstab: does a model survive fp16, bf16 or fp8, where does it break, and why?

The names in `__all__` are the public API. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from numstab_core.base.collector import collector_paused
from numstab_core.base.errors import NumstabError

if TYPE_CHECKING:
    from numstab_core.analyses.convert.convert import convert
    from numstab_core.analyses.diff.diff import diff
    from numstab_core.analyses.gradcheck.check import check_gradients
    from numstab_core.analyses.plan.plan import plan
    from numstab_core.analyses.plan.saved_plan import Plan
    from numstab_core.analyses.quantize.quantize import quantize
    from numstab_core.analyses.stability.suite import check_stability
    from numstab_core.analyses.trace.trace import trace
    from numstab_core.numerics.casting import cast
    from numstab_core.results.run import Run
    from numstab_core.saved_results import load
    from numstab_core.tensors.compare import compare
    from numstab_core.tensors.scan import scan
    from numstab_core.tensors.tracking.precision_tracker import PrecisionTracker
    from numstab_core.tensors.tracking.tensor_tracker import TensorTracker
    from numstab_core.training.loss_scaler import LossScaler
    from numstab_core.training.recording.callback import RecorderCallback
    from numstab_core.training.recording.recorder import record

__all__ = [
    "LossScaler",
    "NumstabError",
    "Plan",
    "PrecisionTracker",
    "RecorderCallback",
    "Run",
    "TensorTracker",
    "cast",
    "check_gradients",
    "check_stability",
    "compare",
    "convert",
    "diff",
    "load",
    "plan",
    "quantize",
    "record",
    "scan",
    "trace",
]

_HOMES = {
    "LossScaler": "training.loss_scaler",
    "Plan": "analyses.plan.saved_plan",
    "PrecisionTracker": "tensors.tracking.precision_tracker",
    "RecorderCallback": "training.recording.callback",
    "Run": "results.run",
    "TensorTracker": "tensors.tracking.tensor_tracker",
    "cast": "numerics.casting",
    "check_gradients": "analyses.gradcheck.check",
    "check_stability": "analyses.stability.suite",
    "compare": "tensors.compare",
    "convert": "analyses.convert.convert",
    "diff": "analyses.diff.diff",
    "load": "saved_results",
    "plan": "analyses.plan.plan",
    "quantize": "analyses.quantize.quantize",
    "record": "training.recording.recorder",
    "scan": "tensors.scan",
    "trace": "analyses.trace.trace",
}


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that a program loads only what it needs."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector_paused():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
