"""Between latents and video frames: sampling and decoding together, and encoding what is given."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .codec import Codec, Decoder
from .config import SamplerConfig
from .flow import Noise, seeded_noise
from .geometry import TIME_STRIDE, latent_frames, latent_size, video_frames
from .run import Cell
from .sampler import sample, stream
from .timeline import Timeline
from .wan.transformer import WanTransformer

Frames = Generator[Tensor, None, None]
"""Consecutive pieces of a video, each uint8 RGB [B, frames, H, W, 3] on the CPU."""


def stream_frames(
    model: WanTransformer | Sequence[WanTransformer],
    text: Tensor | Timeline,
    codec: Decoder,
    *,
    size: tuple[int, int],
    frames: int | None,
    config: SamplerConfig,
    skip: int = 0,
    overlap: int = 0,
    **options: Any,
) -> Frames:
    """Sample and decode together, in flat memory. Other arguments are those of `stream`.

    Args:
        size: (width, height) in pixels.
        frames: exactly how many video frames to give; None for no end.
        skip: leading frames to leave out, such as those of a prefix that the caller already has.
        overlap: CausVid's long-video mode: start again after every window, from this many latent
            frames of the last one. Its weights were trained for 3.
    """
    length = None if frames is None else latent_frames(skip + frames)
    shape = (length, *latent_size(*size))
    options["decoder"] = codec
    if overlap:
        check_overlap(config, overlap, codec)
        assert isinstance(codec, Codec)
        pieces = _overlapping(model, text, codec, shape, config, overlap, **options)
    else:
        blocks = stream(model, text, shape=shape, config=config, **options)
        pieces = _decoded(blocks, codec, options.get("compile", False))
    return cut_frames(pieces, skip, frames)


def check_overlap(config: SamplerConfig, overlap: int, codec: Decoder) -> None:
    block, window = config.block_frames, config.window_frames
    if overlap % block or window % block or not 0 < overlap < window or config.bidirectional:
        raise ValueError(
            f"overlap needs a causal model, and it and the window ({window}) must be whole blocks "
            f"of {block} latent frames, the overlap the shorter; got {overlap}"
        )
    if not isinstance(codec, Codec):
        raise ValueError("overlap re-encodes a frame, which needs the full VAE, not TAEHV")


def _decoded(blocks: Generator[Tensor, None, None], decoder: Decoder, compile: bool) -> Frames:
    with closing(blocks):
        decode = decoder.decoding(compile=compile)
        yield from map(decode, blocks)


def cut_frames(pieces: Frames, skip: int, frames: int | None) -> Frames:
    """At most `frames` of them, after the first `skip`."""
    with closing(pieces):
        for piece in pieces:
            kept = piece[:, skip:][:, :frames]
            skip = max(0, skip - piece.shape[1])
            if kept.shape[1]:
                yield kept
            if frames is not None:
                frames -= kept.shape[1]


def _overlapping(
    model: WanTransformer | Sequence[WanTransformer],
    text: Tensor | Timeline,
    codec: Codec,
    shape: tuple[int | None, int, int],
    config: SamplerConfig,
    overlap: int,
    *,
    seed: int = 0,
    noise: Noise | None = None,
    prefix: Tensor | None = None,
    on_step: Callable[[Cell], None] = lambda cell: None,
    **options: Any,
) -> Frames:
    """Each window is a video of its own, whose first latent frame must be an image's."""
    if options.get("source") is not None or options.get("ranks"):
        raise ValueError("overlap works neither with a source video nor across processes")
    length, *size = shape
    window, block, drawn = config.window_frames, config.block_frames, noise or seeded_noise(seed)
    if prefix is not None and prefix.shape[2] >= window:
        raise ValueError(f"with overlap, the prefix must be under a window of {window} frames")
    timeline = text if isinstance(text, Timeline) else Timeline(text)
    stride, blocks = window - overlap, None if length is None else -(-length // block)
    timeline.warn_of_unused(block, blocks)

    def sample_window(start: int, frames: int, prefix: Tensor | None) -> Tensor:
        first = start // block
        return sample(
            model,
            timeline.seen_from(start),
            shape=(frames, size[0], size[1]),
            config=config,
            prefix=prefix,
            noise=lambda index, step, shape: drawn(first + index, step, shape),
            on_step=lambda cell: on_step(replace(cell, block=first + cell.block, blocks=blocks)),
            **options,
        )

    for start in itertools.count(0, stride):
        left = window + 1 if length is None else length - start
        latents = sample_window(start, min(left, window), prefix)
        pixels = codec.decoding(compile=options.get("compile", False))(latents)
        if left <= window:
            yield pixels
            return
        joint = TIME_STRIDE * stride
        yield pixels[:, :joint]
        image = codec.encoding()(pixels[:, joint : joint + 1])
        prefix = torch.cat([image, latents[:, :, stride + 1 :]], 2)


def encode_frames(codec: Codec, frames: Iterable[Tensor]) -> Tensor:
    """Latents [1, 16, T, h, w] of uint8 frames [H, W, 3]; the last one repeats to fill them."""
    encode, frames, latents = codec.encoding(), iter(frames), []
    for count in itertools.chain([1], itertools.repeat(TIME_STRIDE)):
        group = list(itertools.islice(frames, count))
        if not group:
            break
        latents.append(encode(torch.stack(group + group[-1:] * (count - len(group)))[None]))
    if not latents:
        raise ValueError("the video has no frames")
    return torch.cat(latents, 2)


def encode_ending(codec: Codec, frames: Iterable[Tensor], config: SamplerConfig) -> Tensor:
    """The prefix that continues a video of any length: as much of its end as a block can see.

    It ends exactly on the last frame, so the join neither repeats nor drops one. Frames that do
    not fill a latent frame, or a block, are left off at the start instead.
    """
    block = config.block_frames
    ending = deque(frames, video_frames(max(block, config.window_frames - block)))
    length = (len(ending) - 1) // TIME_STRIDE + 1
    if length > block:
        length -= length % block
    return encode_frames(codec, list(ending)[len(ending) - video_frames(length) :])
