"""Picks the tensors out of a model's output and scores them, for any task."""
