"""What a block sees of earlier frames: the window, a ring cache of it, and its cache-free twin."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .config import SamplerConfig
from .rings import Rings
from .wan.attention import SDPA, Kernel, attention
from .wan.transformer import Attend, full_attention


class Cache(Protocol):
    def open(self, start: int, frames: int) -> Attend:
        """Self-attention for one pass over whole blocks, from latent frame `start` on.

        Each block sees itself and its window, and replaces what was stored for its frames.
        """


def window(config: SamplerConfig, end: int) -> tuple[range, range]:
    """The (sink, recent) latent frames seen by the block that ends before frame `end`."""
    sinks = min(config.sink_frames, end)
    return range(sinks), range(max(sinks, end - config.window_frames + sinks), end)


def block_causal(config: SamplerConfig) -> Attend:
    """Attention over a whole clip in which each block sees itself and its window.

    One unmasked call a block keeps the fused kernels, their backward included, on every device.
    """

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = []
        for start in range(0, k.shape[1], config.block_frames):
            end = min(start + config.block_frames, k.shape[1])
            sinks, recent = window(config, end)
            keys, values = (
                torch.cat([x[:, : sinks.stop], x[:, recent.start : end]], 1)
                if sinks and sinks.stop < recent.start
                else x[:, end - len(sinks) - len(recent) : end]
                for x in (k, v)
            )
            outputs.append(full_attention(layer, q[:, start:end], keys, values))
        return torch.cat(outputs, 1)

    return attend


@dataclass(frozen=True)
class _Write:
    """One block's place in the ring."""

    frames: range
    """Counted from the start of the pass."""
    runs: list[tuple[slice, slice]]
    """(frames, slots): more than one pair where the ring wraps."""
    filled: int


class RingCache:
    """A fixed number of frame slots a layer.

    Keys are stored after RoPE and attention has no mask, so the order of slots is irrelevant. A
    new frame takes the slot of the frame leaving the window, or else the next free one, so the
    filled slots are always a prefix and attention reads a view. The books are Python integers.
    """

    def __init__(self, config: SamplerConfig, rings: Rings, kernel: Kernel = SDPA) -> None:
        self._config, self._rings, self._kernel = config, rings, kernel
        self._held: list[int] = []  # the frame in each filled slot

    def open(self, start: int, frames: int) -> Attend:
        stored, size = len(self._held), self._config.block_frames
        writes = [self._place(start, range(f, f + size)) for f in range(0, frames, size)]
        written = [slot for slot, frame in enumerate(self._held) if frame >= start]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            skipped = k.shape[1] - q.shape[1]
            outputs = []
            with self._rings.visit(layer, k, stored, written) as ring:
                # In a full ring a block takes slots that the one before still reads, so the
                # blocks of a fused pass take turns: write, attend, write, attend.
                for write in writes:
                    for source, slots in write.runs:
                        ring[0, :, slots], ring[1, :, slots] = k[:, source], v[:, source]
                    if write.frames.start >= skipped:
                        queries = q.narrow(1, write.frames.start - skipped, size).flatten(1, 2)
                        keys, values = ring[:, :, : write.filled].flatten(2, 3)
                        outputs.append(attention(queries, keys, values, self._kernel))
            if len(outputs) > 1:
                return torch.cat(outputs, 1)
            return outputs[0] if outputs else q.flatten(1, 2)

        return attend

    def _place(self, start: int, frames: range) -> _Write:
        sinks, recent = window(self._config, start + frames.stop)
        runs: list[tuple[slice, slice]] = []
        for offset in frames:
            frame = start + offset
            if frame not in self._held:
                leaving = [held for held in self._held if sinks.stop <= held < recent.start]
                if leaving:
                    self._held[self._held.index(min(leaving))] = frame
                else:
                    self._held.append(frame)
            slot = self._held.index(frame)
            length = 1
            if runs and runs[-1][1].stop == slot:
                length += slot - runs.pop()[1].start
            runs.append(
                (slice(offset + 1 - length, offset + 1), slice(slot + 1 - length, slot + 1))
            )
        return _Write(frames, runs, len(self._held))
