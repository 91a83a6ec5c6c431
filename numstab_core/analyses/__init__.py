"""The questions that numstab answers about a model, a folder each. They share `engine.evaluate` and `engine.judge`."""
