"""One reader for each file format, all yielding the same lazy tensor."""
