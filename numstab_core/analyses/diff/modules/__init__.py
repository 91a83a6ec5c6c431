"""Compares two torch models module by module, to find those that compute something else."""
