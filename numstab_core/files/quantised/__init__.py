"""Quantised weights, read as the values that they stand for."""
