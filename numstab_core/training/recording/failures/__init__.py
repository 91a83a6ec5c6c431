"""Notices a step that is not finite, and finds its cause."""
