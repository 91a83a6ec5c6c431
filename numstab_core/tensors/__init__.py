"""Work on stored tensors. `scan`, `compare` and `convert` are here, and the parts of each in a folder."""
