"""Opens the models of the diffusers library. It needs the diffusers extra."""
