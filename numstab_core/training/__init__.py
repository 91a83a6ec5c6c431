"""Training runs: the recorder, what its files show, and loss scaling. Reading a recording never loads torch."""
