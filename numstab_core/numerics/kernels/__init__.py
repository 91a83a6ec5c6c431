"""The compiled passes over many values."""
