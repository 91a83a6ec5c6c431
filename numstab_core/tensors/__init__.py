"""Work on stored tensors."""
