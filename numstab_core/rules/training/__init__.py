"""The rules for a training run."""
