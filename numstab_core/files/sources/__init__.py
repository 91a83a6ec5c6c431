"""From what a user names, such as a folder or a hub id, to checkpoints of tensors."""
