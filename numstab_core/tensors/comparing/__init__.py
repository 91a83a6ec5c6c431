"""Lines up two sets of tensors, and measures each pair."""
