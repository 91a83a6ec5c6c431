"""For each kind of model: its inputs, the outputs that matter, and their score."""
