"""What rounding a model's weights does to its output."""
