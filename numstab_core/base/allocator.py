"""Steers glibc's allocator, whose defaults suit neither a model's layers nor a cluster's workers."""

import ctypes
import platform

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_REUSED = 32 << 20  # bytes. Left to itself, glibc works its way up to this.


def give_back_memory() -> None:
    """Return freed memory to the system.

    glibc keeps what is freed between allocations that live on, which over a model's layers comes to gigabytes.
    """
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def reuse_freed_memory() -> None:
    """Undo Dask's setting, by which each array's pages come new from the system. That slows a scan sixfold."""
    if _IS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)
