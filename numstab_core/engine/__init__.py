"""The engine's own terms, which every back end and analysis shares. Nothing here imports torch."""
