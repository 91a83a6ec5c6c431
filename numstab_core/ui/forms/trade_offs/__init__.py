"""The choices of the Trade-offs page, for a quantised model and for stored tensors."""
