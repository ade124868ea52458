"""Model files: finding, reading, identifying, loading and writing them."""

from .card import Card
from .checkpoint import Checkpoint, read_checkpoint
from .loading import load_model
from .presets import PRESETS
from .saving import save_lora, save_model

__all__ = [
    "PRESETS",
    "Card",
    "Checkpoint",
    "load_model",
    "read_checkpoint",
    "save_lora",
    "save_model",
]
