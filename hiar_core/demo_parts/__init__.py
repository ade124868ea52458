"""The demo model's stand-ins for the VAE and the text encoder."""
