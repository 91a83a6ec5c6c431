"""Finds the worst slices of an output: its examples, runs of positions, rows, columns and single values."""
