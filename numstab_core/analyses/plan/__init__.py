"""The plan: the cheapest change that lets a model run in low precision."""
