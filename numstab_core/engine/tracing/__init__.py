"""Traces a candidate on its worst batches, blames its ops, and puts that before the rules."""
