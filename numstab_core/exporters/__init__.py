"""The forms in which a model is delivered. Each writes its files, and opens them again to be measured."""
