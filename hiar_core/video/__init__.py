"""Video and image files. Frames are uint8 RGB tensors, and sizes are (width, height)."""

from .clip import VideoClip
from .images import fit, read_image
from .reader import count_frames, read_frames
from .settings import read_settings
from .writer import VideoWriter

__all__ = [
    "VideoClip",
    "VideoWriter",
    "count_frames",
    "fit",
    "read_frames",
    "read_image",
    "read_settings",
]
