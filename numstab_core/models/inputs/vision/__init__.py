"""Pictures as a model's inputs."""
