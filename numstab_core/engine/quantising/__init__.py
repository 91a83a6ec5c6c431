"""Schemes, the layers that they apply to, and the harm of rounding those."""
