"""The fields that say which model to run, and on what."""
