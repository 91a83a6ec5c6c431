"""Puts a torch model under a Precision."""
