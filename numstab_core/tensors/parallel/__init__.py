"""Spreads work on chunks over threads or a cluster."""
