"""What a trace's result holds beside its findings."""
