"""Rebuilds a torch module from the JSON graph and the weights of a .pt2 file, and runs no code from it."""
