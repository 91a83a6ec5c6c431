"""Records the reference's run, within a bound on memory."""
