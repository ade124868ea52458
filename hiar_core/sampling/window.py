"""Windows: which earlier latent frames a pass attends to, and at which rotary positions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ..config import SamplerConfig


@dataclass(frozen=True)
class View:
    """What the latent frames of one block attend to, besides each other."""

    frames: range
    """The block's own latent frames, counted from the start of the video."""
    position: int
    """The position of the first of them. The others follow without a gap."""
    earlier: Mapping[int, int]
    """The position of each earlier latent frame that is seen, oldest frame first."""


class Window(Protocol):
    """The rule that gives each block its view. Caches, masks and stages know no other.

    A frame that has left the window never returns, and a view holds at least as many frames as
    the one before it. So a ring cache can always be read whole, with no mask.
    """

    def view(self, frames: range) -> View: ...


@dataclass(frozen=True)
class SlidingWindow:
    """The first `sinks` frames of the video and the latest ones, each at its true position."""

    size: int
    """The most latent frames in a view, the block's own and the sinks included."""
    sinks: int = 0

    def view(self, frames: range) -> View:
        sinks = range(min(self.sinks, frames.start))
        recent = range(max(sinks.stop, frames.stop - self.size + self.sinks), frames.start)
        return View(frames, frames.start, {frame: frame for frame in (*sinks, *recent)})


def window_for(config: SamplerConfig) -> Window:
    return SlidingWindow(config.window_frames, config.sink_frames)
