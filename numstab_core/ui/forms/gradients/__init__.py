"""The gradient check's form and its settings."""
