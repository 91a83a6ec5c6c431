"""Runs two models side by side, a module at a time."""
