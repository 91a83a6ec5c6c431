"""Charts along steps."""
