"""The work that opens or runs a model."""
