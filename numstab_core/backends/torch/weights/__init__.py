"""Weights that stay where they are stored, and the products with them."""
