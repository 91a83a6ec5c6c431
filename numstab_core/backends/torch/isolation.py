"""Keeps work with torch apart from the caller's state and from other threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from numstab_core.backends.torch.private import scripts_as_written

# torch's random state and default dtype belong to the process, so models run one at a time.
ONE_AT_A_TIME = threading.RLock()


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def reseed(device: torch.device) -> None:
    torch.default_generator.manual_seed(0)
    generator_of(device).manual_seed(0)


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Gives every run the same random numbers, and the caller its own random state back afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(device)
        yield


@contextmanager
def tf32_set(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 for a while.

    torch has older and newer switches, and `cudnn.flags()` raises unless both agree. The older ones set both.
    """
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    mkldnn: Any = torch.backends.mkldnn
    before = [(backend, backend.fp32_precision) for backend in (matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul)]
    cudnn_had_tf32 = cudnn.conv.fp32_precision == "tf32"
    level = "high" if matmul.fp32_precision == "tf32" else "highest"
    with suppress(RuntimeError):  # the caller has set the newer ones alone
        level = torch.get_float32_matmul_precision()
    cudnn.allow_tf32 = matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(level)
        cudnn.allow_tf32 = cudnn_had_tf32
        for backend, setting in before:
            backend.fp32_precision = setting


@contextmanager
def _onednn_in_fp32() -> Iterator[None]:
    """Stops a CPU from multiplying fp32 in bf16 or TF32, as `set_float32_matmul_precision("medium")` lets it."""
    mkldnn: Any = torch.backends.mkldnn
    before = [(backend, backend.fp32_precision) for backend in (mkldnn.matmul, mkldnn.conv, mkldnn.rnn)]
    for backend, _ in before:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, setting in before:
            backend.fp32_precision = setting


@contextmanager
def switches_off() -> Iterator[None]:
    """Turns autocast and narrower products off for a while, on every device, as they are for a reference."""
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        tf32_set(False),
        _onednn_in_fp32(),
    ):
        yield


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Shields a run from other threads, and from the caller's random state, autocast, grad mode and TF32 settings."""
    with (
        ONE_AT_A_TIME,
        seeded(device),
        torch.inference_mode(False),
        torch.no_grad(),
        switches_off(),
        scripts_as_written(),
    ):
        fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            # It zeroes padded positions, but only in runs that nothing watches or differentiates.
            torch.backends.mha.set_fastpath_enabled(False)
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
