"""Video and image files. Frames are uint8 RGB tensors, and sizes are (width, height)."""

from .images import fit, read_image
from .reader import count_frames, read_frames
from .settings import own_size, read_settings
from .writer import VideoWriter

__all__ = [
    "VideoWriter",
    "count_frames",
    "fit",
    "own_size",
    "read_frames",
    "read_image",
    "read_settings",
]
