"""The `numstab` command."""
