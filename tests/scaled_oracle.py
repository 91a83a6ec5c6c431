"""Scaled formats a block at a time, from gfloat and ml_dtypes. It imports nothing from numstab."""

import gfloat
import ml_dtypes
import numpy as np
from gfloat import formats

MX = {
    "mxfp8": formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": formats.format_info_mxfp8_e5m2,
    "mxfp6_e2m3": formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": formats.format_info_mxfp6_e3m2,
    "mxfp4": formats.format_info_mxfp4_e2m1,
}
_ELEMENTS = {
    "fp8_e4m3": (448, ml_dtypes.float8_e4m3fn),
    "fp8_e5m2": (57344, ml_dtypes.float8_e5m2),
    "int8": (127.5, None),
    "int4": (7.5, None),
    "nvfp4": (6, ml_dtypes.float4_e2m1fn),
}


def _block(x, base, option, tensor_peak):
    peak = np.abs(x).max()
    if not peak:
        return x
    if base in MX:

        def rounded_up(_emax, _values):
            return 2.0 ** np.clip(np.ceil(np.log2(float(peak) / MX[base].etype.max)), -127, 127)

        return gfloat.quantize_block(
            MX[base], x.astype(np.float64), rounded_up if option else gfloat.compute_scale_amax
        )
    largest, dtype = _ELEMENTS[base]
    scale = peak / np.float32(largest)
    if base == "nvfp4":
        outer = tensor_peak / np.float32(448 * 6)
        if not (scale := np.minimum(scale / outer, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * outer):
            return 0 * x
    ratios = (x / scale).clip(-largest, largest)
    return (ratios.astype(dtype).astype(np.float32) if dtype else np.rint(ratios).clip(max=largest - 0.5)) * scale


def _with_zero_point(x):
    """In int4."""
    low, high = min(x.min(), np.float32(0)), max(x.max(), np.float32(0))
    if not (scale := (high - low) / np.float32(15)):
        return x
    zero = np.rint(-8 - low / scale)
    return (np.rint(x / scale + zero).clip(-8, 7) - zero) * scale


def _in_squares(x, base):
    matrices = x.reshape(-1, *np.atleast_2d(x).shape[-2:]).copy()
    for matrix in matrices:
        for top in range(0, len(matrix), 128):
            for left in range(0, matrix.shape[1], 128):
                square = matrix[top : top + 128, left : left + 128]
                square[:] = _block(square, base, "", None)
    return matrices.reshape(x.shape)


def quantised(x, name):
    """A float32 array after the round trip."""
    base, _, option = name.removesuffix(":asym").partition(":")
    if option == "block128x128":
        return _in_squares(x, base)
    rows = x.reshape(1, -1) if option == "tensor" else x.reshape(-1, x.shape[-1])
    size = 32 if base in MX else 16 if base == "nvfp4" else int(option[5:]) if option[-1].isdigit() else rows.shape[1]
    peak = np.abs(x).max()
    blocks = (row[at : at + size] for row in rows for at in range(0, len(row), size))
    rounded = [_with_zero_point(b) if name.endswith(":asym") else _block(b, base, option, peak) for b in blocks]
    return np.concatenate(rounded).reshape(x.shape)
