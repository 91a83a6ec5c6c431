"""What a careful engineer would write without a compiler: statistics and cast errors, a chunk at a time.

Both leave out work that the scan does (the exponent histogram, channel peaks, care for NaN and for
extreme magnitudes), so ratios against them err on the low side.
"""

import math

import ml_dtypes
import numpy as np
import torch

FORMATS = {"fp16": "float16", "bf16": "bfloat16", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def with_torch(tensor: torch.Tensor, chunk: int) -> dict[str, float]:
    """SQNR per format. torch spreads each operation over all cores."""
    energy, noise, parts = 0.0, dict.fromkeys(FORMATS, 0.0), []
    for piece in tensor.reshape(-1).split(chunk):
        x = piece.float()
        magnitude, nonzero = x.abs(), torch.count_nonzero(x)
        parts.append((*torch.aminmax(x), x.sum(), x.isnan().sum(), x.isinf().sum(), nonzero))
        energy += float(x @ x)
        for name, dtype in FORMATS.items():
            y = x.to(getattr(torch, dtype)).float()
            error = (x - y).abs_()
            noise[name] += float(error @ error)
            overflow = torch.count_nonzero(magnitude > torch.finfo(getattr(torch, dtype)).max)
            parts.append((error.max(), (error / magnitude).max(), overflow, nonzero - torch.count_nonzero(y)))
    return _sqnr(energy, noise)


def with_numpy(array: np.ndarray, chunk: int) -> dict[str, float]:
    """SQNR per format, on one core."""
    energy, noise, parts = 0.0, dict.fromkeys(FORMATS, 0.0), []
    flat = array.reshape(-1)
    for start in range(0, flat.size, chunk):
        x = flat[start : start + chunk].astype(np.float32, copy=False)
        magnitude, nonzero = np.abs(x), np.count_nonzero(x)
        parts.append((x.min(), x.max(), x.sum(), np.isnan(x).sum(), np.isinf(x).sum(), nonzero))
        energy += float(x @ x)
        for name, dtype in FORMATS.items():
            y = x.astype(dtype).astype(np.float32)
            error = np.abs(x - y)
            noise[name] += float(error @ error)
            overflow = np.count_nonzero(magnitude > float(ml_dtypes.finfo(dtype).max))
            with np.errstate(invalid="ignore"):
                parts.append((error.max(), (error / magnitude).max(), overflow, nonzero - np.count_nonzero(y)))
    return _sqnr(energy, noise)


def _sqnr(energy: float, noise: dict[str, float]) -> dict[str, float]:
    return {name: 10 * math.log10(energy / total) if total else math.inf for name, total in noise.items()}
