"""What only a training run's result has: its curves, the links of its updates, and their checks."""
