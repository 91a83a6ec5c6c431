"""Charts of tensors and ops."""
