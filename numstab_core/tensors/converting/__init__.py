"""Which format each tensor gets, and casting it."""
