"""Builds a model of transformers from its config and its files, and runs no code of the model's own."""
