"""Finds the tensors in a pickle without running it."""
