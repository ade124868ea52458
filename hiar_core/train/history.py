"""The cache under gradient: append-only and detached.

A ring is written in place, which would leak gradient into earlier blocks and would have changed
by the time that a checkpointed layer is recomputed.
"""

import torch
from torch import Tensor

from ..cache import window
from ..config import SamplerConfig
from ..wan.attention import attention
from ..wan.transformer import Attend

Keys = dict[int, tuple[Tensor, Tensor]]
"""One block's keys and values by layer, each [B, F, S, heads, head_dim]."""


class History:
    """A `cache.Cache` for passes of one block."""

    def __init__(self, config: SamplerConfig) -> None:
        self._config = config
        self._blocks: dict[int, Keys] = {}  # by first frame
        self._passes = 0

    def open(self, start: int, frames: int) -> Attend:
        assert frames == self._config.block_frames
        seen = [
            (first, slice(max(part.start - first, 0), min(part.stop - first, frames)))
            for part in window(self._config, start + frames)
            for first in self._blocks
            if first < start and max(first, part.start) < min(first + frames, part.stop)
        ]
        past = [(self._blocks[first], kept) for first, kept in seen]
        self._blocks = {first: self._blocks[first] for first, _ in seen} | {start: {}}
        self._passes += 1
        this_pass = self._passes

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if this_pass == self._passes:  # and not a recomputation after the commit
                self._blocks[start].setdefault(layer, (k.detach(), v.detach()))
            if past and q.shape[1]:
                k = torch.cat([*(keys[layer][0][:, kept] for keys, kept in past), k], 1)
                v = torch.cat([*(keys[layer][1][:, kept] for keys, kept in past), v], 1)
            return attention(q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2))

        return attend
