"""Videos as a player shows them, a frame at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..base.geometry import MAX_SECONDS, WAN21, Size
from .colours import Colours
from .images import fit

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

Source = str | Path | BinaryIO
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".gif")


def _name(source: Source) -> str:
    return str(source if isinstance(source, str | Path) else getattr(source, "name", "the video"))


@contextmanager
def opened(source: Source) -> Iterator[InputContainer]:
    """A container with a video stream. FFmpeg's errors become ones that name the file."""
    import av

    # An absolute path is never taken for a URL, and a playlist can't reach the network.
    file = str(Path(source).absolute()) if isinstance(source, str | Path) else source
    if not isinstance(file, str) and file.seekable():
        file.seek(0)
    options = {"protocol_whitelist": "file"}
    # Old files have tags that are not UTF-8. PyAV 19 always lets them pass, and has no switch.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
    try:
        with av.open(file, "r", options=options, **lenient) as container:
            if not container.streams.video:
                raise ValueError(f"{_name(source)} has no video in it")
            yield container
    except av.FFmpegError as error:
        raise ValueError(
            f"can't read {_name(source)} as a video: {error.strerror}; "
            "check the path, and that a player shows it"
        ) from error


def read_frames(
    source: Source,
    size: Size | None = None,
    fps: float | None = WAN21.fps,
    first: int = 0,
    check: Callable[[], None] | None = None,
) -> Generator[Tensor, None, None]:
    """uint8 RGB frames [H, W, 3] from number `first` on: upright, with square pixels, and fitted
    to `size`.

    They come at `fps` a second whatever the file's own rate is; None gives each stored frame once.
    `check` is called for every stored frame, the skipped ones too, and may raise to cancel.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise ValueError(f"fps must be above 0; got {fps}")
    with opened(source) as container:
        stream = container.streams.video[0]
        aspect, to_rgb = float(stream.sample_aspect_ratio or 1), Colours(stream)
        for frame, numbers in _numbered(source, container, fps, check):
            if (count := numbers.stop - max(first, numbers.start)) > 0:
                pixels, aspect_shown = _upright(to_rgb(frame), frame, aspect)
                size = size or (round(pixels.shape[1] * aspect_shown), pixels.shape[0])
                pixels = fit(pixels[None], size, aspect_shown)[0]
                for _ in range(count - 1):
                    yield pixels.clone()
                yield pixels


def count_frames(
    source: Source, fps: float = WAN21.fps, check: Callable[[], None] | None = None
) -> int:
    """How many `read_frames` gives, without the cost of converting them."""
    with opened(source) as container:
        return sum(len(numbers) for _, numbers in _numbered(source, container, fps, check))


def _numbered(
    source: Source, container: InputContainer, fps: float | None, check: Callable[[], None] | None
) -> Iterator[tuple[VideoFrame, range]]:
    """Each stored frame that is shown at `fps`, and the numbers of the frames that show it."""
    stream, given = container.streams.video[0], 0
    stream.codec_context.thread_type = "AUTO"
    for frame, end in _timed(container, stream):
        if check:
            check()
        if fps is None:
            due = given + 1
        elif end > MAX_SECONDS:
            raise ValueError(f"{_name(source)} is longer than the limit of {MAX_SECONDS} s")
        else:  # after the first, each is the one on screen in the middle of its interval
            due = max(1, math.floor(end * fps + 0.5))
        if due > given:
            yield frame, range(given, due)
            given = due
    if not given:
        raise ValueError(f"{_name(source)} holds no frames; check that a player shows it")


def _timed(container: InputContainer, stream: VideoStream) -> Iterator[tuple[VideoFrame, float]]:
    """Each frame, and the seconds from the first frame until it leaves the screen."""
    usual = float(1 / (stream.guessed_rate or Fraction(WAN21.fps)))
    shown, origin, start = None, 0.0, 0.0
    for frame in container.decode(stream):
        if shown is None:
            origin = frame.time or 0.0
        else:  # a raw stream has no times
            start = start + usual if frame.time is None else max(start, frame.time - origin)
            yield shown, start
        shown = frame
    if shown is not None:
        stated = getattr(shown, "duration", 0) * (shown.time_base or 0)  # PyAV 15 and later
        yield shown, start + (float(stated) or usual)


def _upright(pixels: np.ndarray, frame: VideoFrame, aspect: float) -> tuple[Tensor, float]:
    """The pixels [H, W, 3] after the file's quarter turns and mirroring, and their aspect."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is not None:
        # It takes (x, y) to (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, aspect, a, d = pixels.swapaxes(0, 1), 1 / aspect, c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return torch.from_numpy(pixels.copy()), aspect
