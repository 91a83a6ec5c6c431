"""Files in and out. Every reader yields the same lazy tensor."""
