"""Formats as data, rounding, the compiled kernels and the error measures."""
