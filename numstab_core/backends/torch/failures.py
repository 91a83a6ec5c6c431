"""Turns the exceptions that a model raises into results, or into messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.workload import Workload, infer
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.engine.executable import Execution, Raised
from numstab_core.results.sites import Site


@contextmanager
def at_full_precision(problem: str) -> Iterator[None]:
    """For a run that has nothing to fall back on: any exception becomes a NumstabError that starts with `problem`."""
    try:
        yield
    except NumstabError:
        raise
    except Exception as error:
        raise NumstabError(f"{problem} at full precision: {one_line(error)}") from error


def execute(workload: Workload, device: torch.device, interceptor: Interceptor) -> Execution:
    """Run a candidate. An exception that the model raises is part of the result."""
    try:
        return Execution(infer(workload, device, interceptor))
    except NumstabError:
        raise
    except torch.OutOfMemoryError as error:  # which says nothing of the format
        raise NumstabError(f"{device} ran out of memory. Give shorter inputs.") from error
    except Exception as error:
        return Execution([], raised_in(error, interceptor))


def raised_in(error: Exception, interceptor: Interceptor) -> Raised:
    """Describe an exception, with the op or the module in which the interceptor saw it arise."""
    call = interceptor.failed[0] if interceptor.failed and interceptor.failed[1] is error else None
    return Raised(
        site=call.key.site if call else Site(interceptor.failed_module or "", "forward"),
        text=one_line(error),
        constants=call.constants if call else (),
        constant_overflows="converted to type" in str(error) and "without overflow" in str(error),
        no_kernel="not implemented for" in str(error),
    )
