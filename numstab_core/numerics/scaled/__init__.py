"""Formats whose elements share a scale, and rounding to them."""
