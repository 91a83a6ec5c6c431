"""Work on running models."""
