"""Finds a model's layers, and calibrates and rounds them."""
