"""The trackers that people call from their own code."""
