"""The views of a Run's rows, from the whole model down to one tensor."""
