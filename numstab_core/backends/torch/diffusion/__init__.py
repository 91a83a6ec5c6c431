"""Runs the models of the diffusers library: a pipeline, or one of its components."""
