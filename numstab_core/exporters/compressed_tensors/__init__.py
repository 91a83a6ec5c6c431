"""A quantised model's folder, in the layout of compressed-tensors: what goes in it, writing it, and loading it."""
