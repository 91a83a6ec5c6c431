"""A scan in one scaled format, against the same measures in torch, on 100M values."""

import math
from functools import partial

import torch
from timing import best_of, print_table

import numstab_core as ns


def e2m1(x: torch.Tensor) -> torch.Tensor:
    size = x.abs().clamp_(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return (size / step).round_().mul_(step).copysign_(x)


def e4m3(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def power_of_two(peaks: torch.Tensor, top: int) -> torch.Tensor:
    return torch.exp2(peaks.log2().floor() - top)


# The block, its scale from its own peak and the tensor's, and the elements' rounding.
FORMATS = {
    "fp8_e4m3:channel": (4096, lambda peaks, _: peaks / 448, e4m3),
    "fp8_e4m3:block128": (128, lambda peaks, _: peaks / 448, e4m3),
    "int4:group64": (64, lambda peaks, _: peaks / 7, torch.round),
    "mxfp8": (32, lambda peaks, _: power_of_two(peaks, 8), e4m3),
    "mxfp4": (32, lambda peaks, _: power_of_two(peaks, 2), e2m1),
    "nvfp4": (16, lambda peaks, top: e4m3(peaks / 6 / (top / 2688)) * (top / 2688), e2m1),
}


def with_torch(tensor: torch.Tensor, format: str, chunk: int) -> float:
    """The SQNR, along with the scan's other figures but for its histogram and channel peaks."""
    block, scale_of, rounded = FORMATS[format]
    top, energy, noise, parts = max(map(abs, torch.aminmax(tensor))) if format == "nvfp4" else None, 0.0, 0.0, []
    for x in tensor.reshape(-1, block).split(chunk // block):
        size, nonzero = x.abs(), torch.count_nonzero(x)
        scale = scale_of(size.amax(1, keepdim=True), top)
        y = rounded(x / scale).mul_(scale)
        error = (x - y).abs_()
        parts.append((*torch.aminmax(x), x.sum(), x.isnan().sum(), x.isinf().sum(), error.max(), (error / size).max()))
        parts.append(nonzero - torch.count_nonzero(y))
        energy, noise = energy + float(x.ravel() @ x.ravel()), noise + float(error.ravel() @ error.ravel())
    return 10 * math.log10(energy / noise)


if __name__ == "__main__":
    tensor, rows = torch.randn(24576, 4096) * 0.02, []
    for format in FORMATS:
        scan = partial(ns.scan, {"w": tensor}, [format])
        assert abs(scan().table["sqnr_db"].item() - with_torch(tensor, format, 1 << 18)) < 0.01
        times = best_of(3, **{str(n): partial(with_torch, tensor, format, 1 << n) for n in (17, 18, 20)})
        ours, theirs = best_of(7, scan=scan)["scan"], min(times.values())
        rows.append((format, f"{theirs * 1e3:.0f} ms", f"{ours * 1e3:.0f} ms", f"{theirs / ours:.1f}x"))
    print_table("Scaled formats (target: 8x)", ("format", "torch", "scan", "ratio"), rows)
