"""Scores and rounds the layers of a torch module."""
