"""Conversions between seconds, video frames, pixels and latents, and the limits on each."""

import math
import re

FPS = 16
CHANNELS = 16
SPACE_STRIDE = 8
TIME_STRIDE = 4
PATCH = 2
SIZE_MULTIPLE = SPACE_STRIDE * PATCH

MAX_SIDE = 4096
MAX_SECONDS = 24 * 60 * 60
MAX_BATCH = 256


def latent_frames(frames: int) -> int:
    """The fewest latent frames that decode to at least `frames` video frames."""
    return math.ceil((frames - 1) / TIME_STRIDE) + 1


def video_frames(latents: int) -> int:
    """Video frames that the first `latents` latent frames decode to: the very first gives one."""
    return max(0, TIME_STRIDE * (latents - 1) + 1)


def frames_in(seconds: float) -> int:
    """The video frames in `seconds`."""
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"the length must be above 0 and at most {MAX_SECONDS} s; got {seconds}")
    return max(1, round(seconds * FPS))


def latent_size(width: int, height: int) -> tuple[int, int]:
    """The latent (h, w) of a video of this many pixels."""
    sides = (width, height)
    if not all(SIZE_MULTIPLE <= side <= MAX_SIDE for side in sides):
        raise ValueError(
            f"width and height must be {SIZE_MULTIPLE} to {MAX_SIDE} pixels; got {width}x{height}"
        )
    if any(side % SIZE_MULTIPLE for side in sides):
        nearest = "x".join(str(round(side / SIZE_MULTIPLE) * SIZE_MULTIPLE) for side in sides)
        raise ValueError(
            f"width and height must be multiples of {SIZE_MULTIPLE} pixels; "
            f"got {width}x{height}, try {nearest}"
        )
    return height // SPACE_STRIDE, width // SPACE_STRIDE


def parse_size(text: str) -> tuple[int, int]:
    """The (width, height) in pixels of a text such as 832x480."""
    match = re.fullmatch(r"\s*(\d+)\s*[xX×*]\s*(\d+)\s*", text)
    if not match:
        raise ValueError(f"a size is WIDTHxHEIGHT in pixels, such as 832x480; got {text!r}")
    width, height = map(int, match.groups())
    latent_size(width, height)
    return width, height


def size_within(size: tuple[int, int], limit: tuple[int, int]) -> tuple[int, int]:
    """The usable (width, height) nearest in shape to `size`, with about `limit`'s area at most."""
    scale = min(1, math.sqrt(math.prod(limit) / math.prod(size)))
    width, height = (max(1, round(side * scale / SIZE_MULTIPLE)) * SIZE_MULTIPLE for side in size)
    return width, height
