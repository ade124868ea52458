"""Captioned clips as pixels: a function's, or all the whole clips that the user's videos hold."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ..video import count_frames, fit, read_frames
from .captions import captioned_videos, refuse
from .config import CommandConfig
from .data import GENERATED, imported

Clips = Iterator[tuple[str, Tensor]]
"""Captions, each with uint8 [frames, H, W, 3]."""


class Footage:
    def __init__(self, source: str, config: CommandConfig) -> None:
        self._size, self._frames = config.size, config.latent_format.video_frames(config.frames)
        self._fps = config.latent_format.fps
        self._limit = config.count
        self.captions: dict[Path, str] = {}
        """Empty for a function."""
        if source.startswith(GENERATED):
            self._make, self.identity = imported(source), [source]
            if config.count is None or not callable(self._make):
                raise ValueError(f"{source} must be a function, and needs --count, how many clips")
            return
        captions = captioned_videos(Path(source), ignored=config.out / "samples")
        self.captions = dict(islice(captions.items(), config.count))
        self.identity = [f"{p.name} {p.stat().st_size} {text}" for p, text in self.captions.items()]
        self.identity.append(f"at most {config.count}")

    def survey(self) -> dict[str, object]:
        """How many clips there are, and how many each video holds.

        Only decoding tells, which also finds a short or broken video before hours of encoding.
        """
        clips, problems = [], []
        for path in tqdm(self.captions, desc="checking videos", delay=1):
            try:
                clips.append(self._clips_in(path))
            except ValueError as error:
                problems.append(str(error))
        refuse(problems)
        return {"count": min(sum(clips), self._limit or sum(clips)), "clips": clips}

    def _clips_in(self, path: Path) -> int:
        frames = count_frames(path, self._fps)
        if frames < self._frames:
            raise ValueError(
                f"{path} lasts {frames / self._fps:.2f} s, and a clip needs "
                f"{self._frames / self._fps:.2f} s: remove it, or lower --frames"
            )
        return frames // self._frames

    def read(self, numbers: range, clips: Sequence[int]) -> Clips:
        """`clips` is the survey's."""
        if not self.captions:
            for number in numbers:
                caption, pixels = self._make(number, self._frames)
                yield caption, fit(torch.as_tensor(pixels), self._size)
        first = 0
        for (path, caption), count in zip(self.captions.items(), clips, strict=True):
            wanted = range(count)[max(numbers.start - first, 0) : max(numbers.stop - first, 0)]
            frames = read_frames(path, self._size, self._fps, first=wanted.start * self._frames)
            for _ in wanted:
                yield caption, torch.stack(list(islice(frames, self._frames)))
            first += count
