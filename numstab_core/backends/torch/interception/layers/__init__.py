"""Watches the ops that use a layer's weight."""
