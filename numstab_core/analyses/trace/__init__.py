"""The trace: where a model's run in low precision breaks, and why."""
