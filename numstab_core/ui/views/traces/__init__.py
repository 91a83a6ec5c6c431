"""The views of a model's run."""
