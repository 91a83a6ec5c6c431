"""The inputs of a VAE, a denoiser and a whole diffusers pipeline."""
