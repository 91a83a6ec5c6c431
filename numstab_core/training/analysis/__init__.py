"""Reads what a run left behind, and asks what other settings would do. It never loads torch."""
