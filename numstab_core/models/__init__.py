"""What it takes to run a model: where it comes from, its inputs, and the task that scores its output."""
