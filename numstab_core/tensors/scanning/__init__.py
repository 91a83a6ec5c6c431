"""What a format does to stored tensors."""
