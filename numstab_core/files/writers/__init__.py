"""Writes converted checkpoints."""
