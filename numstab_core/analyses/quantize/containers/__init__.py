"""The kinds of file that `quantize` writes, each with what it allows and what its layers cost."""
