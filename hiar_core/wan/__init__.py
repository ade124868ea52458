"""The networks of Wan2.1: transformer, VAE and text encoder."""
