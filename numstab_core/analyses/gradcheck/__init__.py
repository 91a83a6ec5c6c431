"""The gradient check and its expression language."""
