"""Sees each op that a model runs, and keeps, measures or changes it."""
