"""The rules for what goes wrong inside a running model."""
