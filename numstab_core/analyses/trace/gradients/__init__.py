"""The trace of the backward pass."""
