"""Training: `python -m hiar_core.train COMMAND CONFIG`. See docs/training.md."""
