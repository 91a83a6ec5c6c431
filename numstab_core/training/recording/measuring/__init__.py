"""Measures a step's tensors, and what becomes of its update."""
