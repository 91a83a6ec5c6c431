"""A scan in scaled formats, against the same measures in torch, on 100M values."""

import math
from functools import partial

import torch
from support.timing import best_of, print_table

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
    "int4:group64": (64, lambda peaks, _: peaks / 7.5, lambda x: x.round_().clamp_(-8, 7)),
    "mxfp8": (32, lambda peaks, _: power_of_two(peaks, 8), e4m3),
    "mxfp4": (32, lambda peaks, _: power_of_two(peaks, 2), e2m1),
    "nvfp4": (16, lambda peaks, top: e4m3(peaks / 6 / (top / 2688)) * (top / 2688), e2m1),
}


def with_torch(tensor: torch.Tensor, formats: list[str], chunk: int, everything: bool) -> list[float]:
    """Each SQNR, along with the scan's other figures: all of them, or all but the histogram and channel peaks."""
    top = max(map(abs, torch.aminmax(tensor))) if "nvfp4" in formats else None
    energy, noise, parts = 0.0, dict.fromkeys(formats, 0.0), []
    for x in tensor.split(chunk // tensor.shape[1]):
        size, nonzero, energy = x.abs(), torch.count_nonzero(x), energy + float(x.ravel() @ x.ravel())
        parts.append((*torch.aminmax(x), x.sum(), x.isnan().sum(), x.isinf().sum()))
        if everything:
            parts.append((torch.bincount(size.view(torch.int32).ravel() >> 23), size.amax(0), size.amax(1)))
        for format in formats:
            block, scale_of, rounded = FORMATS[format]
            scale = scale_of(size.view(-1, block).amax(1, keepdim=True), top)
            y = rounded(x.view(-1, block) / scale).mul_(scale).view_as(x)
            error = (x - y).abs_()
            parts.append((error.max(), (error / size).max(), nonzero - torch.count_nonzero(y)))
            noise[format] += float(error.ravel() @ error.ravel())
    return [10 * math.log10(energy / total) for total in noise.values()]


def measure(tensor: torch.Tensor, formats: list[str]) -> tuple[str, ...]:
    scan, baseline = partial(ns.scan, {"w": tensor}, formats), partial(with_torch, tensor, formats)
    assert max(abs(scan().table["sqnr_db"] - baseline(1 << 18, False))) < 0.01
    chunk = min((17, 18, 20), key=lambda n: best_of(1, time=partial(baseline, 1 << n, True))["time"])
    full, lean = (partial(baseline, 1 << chunk, everything) for everything in (True, False))
    # Twice, since the first scan shares the cores with torch's pool, which is still spinning.
    times = best_of(4, full=full, lean=lean, first=scan, second=scan)
    ours = min(times["first"], times["second"])
    cells = [(f"{times[kind] * 1e3:,.0f} ms", f"{times[kind] / ours:.1f}x") for kind in ("full", "lean")]
    return f"{ours * 1e3:.0f} ms", *cells[0], *cells[1]


if __name__ == "__main__":
    weights, cases = torch.randn(24576, 4096) * 0.02, {"all six": list(FORMATS)} | {name: [name] for name in FORMATS}
    rows = [(name, *measure(weights, formats)) for name, formats in cases.items()]
    print_table(
        "Scaled formats (target: 8x)", ("format", "scan", "torch", "ratio", "torch, errors only", "ratio"), rows
    )
