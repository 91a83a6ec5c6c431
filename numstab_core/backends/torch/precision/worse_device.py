"""Runs an op that a CPU and a GPU round differently, and gives the result that is further from the exact one."""

from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.devices import DTYPES_OF_16_BITS
from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.precision import running_totals
from numstab_core.engine.ops import op_names
from numstab_core.rules.running.device_notes import Kernel

# A CPU's kernels for these round a sum or a product on the way, which CUDA's hold in fp32.
_ROUNDED_INSIDE_ON_A_CPU = op_names.TRANSPOSED_CONVOLUTIONS | op_names.names(
    "prod log_softmax special_log_softmax nll_loss_nd cross_entropy_loss adaptive_avg_pool3d grid_sampler"
)


def devices_may_differ(call: Call) -> bool:
    """Whether the call is one whose result in 16 bits can depend on the device."""
    return call.op in _ROUNDED_INSIDE_ON_A_CPU or running_totals.keeps_a_running_total(call) or _rounds_a_number(call)


def _rounds_a_number(call: Call) -> bool:
    """Whether the call adds a Python number that its type cannot hold. A CPU rounds that first, and CUDA does not."""
    if call.op not in ("add", "sub", "rsub") or not call.operands or call.operands[0].dtype not in DTYPES_OF_16_BITS:
        return False
    numbers = [float(value) for value in (*call.args, *call.kwargs.values()) if type(value) in (int, float)]
    return bool(numbers) and torch.tensor(numbers, dtype=call.operands[0].dtype, device="cpu").tolist() != numbers


def run_on_worse_device(call: Call) -> tuple[Any, Kernel | None]:
    """Runs the call on a CPU, and puts CUDA's values in its result if they are worse. The gradient stays the CPU's.

    Returns the result, and whose it is. That is None if the two agree.
    """
    before = call.detached()
    result = call.run()
    on_cpu = call.value(result)
    if on_cpu is None or on_cpu.dtype not in DTYPES_OF_16_BITS or on_cpu.layout != torch.strided:
        return result, None
    with torch.no_grad():
        wide = before.mapped(Tensor.float, {on_cpu.dtype: torch.float32})
        exact = wide.value(wide.run())
        assert exact is not None
        if running_totals.keeps_a_running_total(call):
            on_cuda = running_totals.result_on_cuda(before, on_cpu)
        else:
            on_cuda = exact.to(on_cpu.dtype)
        cpu_error, cuda_error = _error(on_cpu, exact), _error(on_cuda, exact)
        if cuda_error > cpu_error:
            on_cpu.data.copy_(on_cuda)
            return result, Kernel.CUDA
    return result, Kernel.CPU if cpu_error > cuda_error else None


def _error(values: Tensor, exact: Tensor) -> tuple[int, float]:
    """How many of the values are not finite, and the norm of the others' errors. The former counts first."""
    errors = (values - exact).nan_to_num_(0, 0, 0)
    return values.numel() - int(values.isfinite().sum()), float(torch.linalg.vector_norm(errors, dtype=torch.float64))
