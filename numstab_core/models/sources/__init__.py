"""From what a user names to a model with its inputs."""
