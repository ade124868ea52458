"""Prompts over time."""

import logging
import math
import threading
from dataclasses import dataclass

from torch import Tensor

from .geometry import FPS, MAX_SECONDS, latent_frames, video_frames

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Cue:
    frame: int
    """The first video frame that may follow this text."""
    text: Tensor
    refresh: bool

    def __post_init__(self) -> None:
        if not isinstance(self.text, Tensor):
            raise ValueError("text must be encoded first: see hiar_core.parts.load_text_encoder")


class Timeline:
    """A standing prompt and the prompts that replace it later. Pass it in place of `text`.

    A prompt takes over at the first block that starts at or after its time, so earlier frames
    stay as they were. With `refresh`, the cached window is recomputed under the new text, which
    makes the change show sooner at the cost of one commit for each block in the window.

    All times count from the second `start` of the run, such as the end of a continued video.
    """

    def __init__(self, text: Tensor, start: float = 0) -> None:
        self._cues, self._origin = [_Cue(0, text, False)], start
        self._lock = threading.Lock()
        self._next_frame = 0

    @property
    def texts(self) -> list[Tensor]:
        return [cue.text for cue in self._cues]

    def at(self, seconds: float, text: Tensor, *, refresh: bool = True) -> "Timeline":
        """Add a prompt at a time. Returns this timeline, so calls chain."""
        if not 0 <= seconds <= MAX_SECONDS:
            raise ValueError(f"a prompt's time must be 0 to {MAX_SECONDS} s; got {seconds}")
        with self._lock:
            self._add(_Cue(math.ceil((self._origin + seconds) * FPS), text, refresh))
        return self

    def change(self, text: Tensor, *, refresh: bool = True) -> float:
        """Change the prompt of a running stream from its next block on, from any thread.

        Returns the second at which the change takes effect. In step-first order every block starts
        at once, so that is the end of the video: ask for block-first order, or for no length.
        """
        with self._lock:
            self._add(_Cue(self._next_frame, text, refresh))
            return max(0, self._next_frame / FPS - self._origin)

    def take(self, start: int, frames: int) -> tuple[Tensor, bool]:
        """The text of the block of these latent frames, and whether it asks for a refresh."""
        with self._lock:
            self._next_frame = video_frames(start + frames)
            cue = next(cue for cue in reversed(self._cues) if cue.frame <= video_frames(start))
        return cue.text, cue.refresh and cue.frame > video_frames(start - frames)

    def unused(self, block_frames: int, blocks: int | None) -> list[float]:
        """The seconds of prompts that no block takes: too late, or too soon followed by another."""
        firsts = [
            math.ceil(latent_frames(c.frame) / block_frames) if c.frame else 0 for c in self._cues
        ]
        ends = [*firsts[1:], math.inf]
        return [
            cue.frame / FPS - self._origin
            for cue, first, end in zip(self._cues, firsts, ends, strict=True)
            if cue.frame and first >= min(end, blocks or math.inf)
        ]

    def warn_of_unused(self, block_frames: int, blocks: int | None) -> None:
        for seconds in self.unused(block_frames, blocks):
            log.warning(
                "The prompt at %g s is never used: the video ends, or the next prompt comes, "
                "before another block starts.",
                seconds,
            )

    def seen_from(self, start: int) -> "Timeline":
        """This timeline, for a run whose first latent frame is `start` of the whole video."""
        return _Later(self, start)

    def _add(self, cue: _Cue) -> None:
        self._cues = sorted([*self._cues, cue], key=lambda cue: cue.frame)


class _Later(Timeline):
    def __init__(self, whole: Timeline, start: int) -> None:
        self._whole, self._start, self._cues = whole, start, whole._cues

    def take(self, start: int, frames: int) -> tuple[Tensor, bool]:
        return self._whole.take(self._start + start, frames)

    def unused(self, block_frames: int, blocks: int | None) -> list[float]:
        return []  # a later run may take them
