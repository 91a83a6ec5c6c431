"""From a user's text and files, or from built-in ones, to the batches that a model takes."""
