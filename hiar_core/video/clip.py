"""A video file, or a stretch of one, that can be read more than once."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from ..base.geometry import WAN21, LatentFormat, Size
from .reader import Source, count_frames, read_frames
from .settings import read_settings


@dataclass(frozen=True)
class VideoClip:
    """The part of `source` that begins at the second `start` and lasts `duration`, if not 0."""

    source: Source
    start: float = 0
    duration: float = 0
    check: Callable[[], None] | None = None
    """Called for every frame that is read. It may raise to cancel."""

    def frames(self, size: Size | None, fps: int, first: int = 0) -> Generator[Tensor, None, None]:
        """uint8 [H, W, 3] at `fps` a second, from the clip's frame `first` on."""
        begin, end = self._bounds(fps)
        with closing(read_frames(self.source, size, fps, begin + first, self.check)) as frames:
            yield from islice(frames, None if end is None else end - begin - first)

    def count(self, fps: int) -> int:
        """How many `frames` gives."""
        begin, end = self._bounds(fps)
        if end is not None:  # the rest of the file may be hours long
            return sum(1 for _ in self.frames((2, 2), fps))
        return max(0, count_frames(self.source, fps, self.check) - begin)

    def size(self, asked: Size, trained: Size, latent_format: LatentFormat = WAN21) -> Size:
        """`asked`, in which a side of 0 stands for the clip's own.

        That is the size of a video that we made, or else its shape at no more than `trained`.
        """
        if all(asked):
            return asked
        with closing(read_frames(self.source)) as frames:
            height, width, _ = next(frames).shape
        if not read_settings(self.source):
            width, height = latent_format.size_within((width, height), trained)
        return asked[0] or width, asked[1] or height

    def _bounds(self, fps: int) -> tuple[int, int | None]:
        end = round((self.start + self.duration) * fps) if self.duration else None
        return round(self.start * fps), end
