"""A stage: consecutive denoising steps that share one cache. Every mode is composed of these."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .block import Block
from .cache import Cache, window
from .config import SamplerConfig
from .denoiser import Clip, Denoiser
from .flow import Noise, add_noise, estimate_x0, euler_step


@dataclass(eq=False)
class Stage:
    """Call it with each block in order: it takes its steps and hands the block back.

    The block's commit waits for the next call. So a block is always handed on before it is
    committed, the last block is never committed, and a commit can share a pass with the next
    block's first step.
    """

    denoiser: Denoiser
    config: SamplerConfig
    steps: range
    noise: Noise
    new_cache: Callable[[], Cache] | None
    """None for a video of one block, which needs no cache."""
    fuse: bool = True
    grad_step: int | None = None
    """The one step whose denoising pass records gradients. Needs `fuse` off."""
    on_step: Callable[[Block, int], None] | None = None
    """Told of each step taken, with the block as that step left it."""

    def __post_init__(self) -> None:
        assert not (self.fuse and self.grad_step is not None)
        self._cache: Cache | None = None
        self._pending: Clip | None = None
        self._committed: list[Clip] = []  # those still in the window, for a refresh

    def __call__(self, block: Block) -> Block:
        block = block.to(self.denoiser.device)
        if self.new_cache and (self._cache is None or block.refresh):
            self._start_cache(block, self.new_cache)
        if block.is_given:
            assert block.given is not None
            self._flush()
            block = replace(block, latents=block.given, estimate=block.given)
            self._commit_later(self._context(block))
            return block
        for step in self.steps:
            seen = self._clip(block, block.latents, self.config.levels[step], step)
            block = self._step(block, seen, step)
            if self.on_step:
                self.on_step(block, step)
        if self.config.context == "input":
            self._remember(seen)  # the denoising pass has left these keys in the cache
        elif self._cache:
            self._commit_later(self._context(block))
        return block

    def _step(self, block: Block, seen: Clip, step: int) -> Block:
        if not (self.fuse and self._pending and self._pending.text is block.text):
            self._flush()
        commit, self._pending = self._pending, None
        level, next_level = self.config.levels[step : step + 2]
        with torch.set_grad_enabled(step == self.grad_step):
            velocity = self.denoiser(self._cache, commit=commit, denoise=seen)
            estimate = estimate_x0(seen.latents, velocity, level)
            if block.given is not None:
                estimate = _overlay(block.given, estimate)
        with torch.no_grad():
            if not next_level:
                latents = estimate
            elif self.config.update == "euler":
                latents = euler_step(seen.latents, velocity, level, next_level)
            else:
                latents = self._noised(block, estimate, next_level, step + 1)
        return replace(block, latents=latents, estimate=estimate)

    def _context(self, block: Block) -> Clip:
        """What later blocks see of this one, which has just taken the stage's last step."""
        assert block.estimate is not None
        step = self.steps[-1]
        level = self.config.context_level(step)
        with torch.no_grad():
            if self.config.context == "matched":
                latents = block.latents
            else:
                latents = self._noised(
                    block, block.estimate, 0 if block.is_given else level, step + 1
                )
            noise_step = step if self.config.context == "input" else step + 1
            return self._clip(block, latents.detach(), level, noise_step)

    def _clip(self, block: Block, latents: Tensor, level: float, step: int) -> Clip:
        """`latents` at `level` as the model is shown them, with the given frames put in."""
        timesteps = [level] * latents.shape[2]
        if block.given is not None:
            given_level = level if self.config.prefix_context == "noised" else 0.0
            latents = _overlay(self._noised(block, block.given, given_level, step), latents)
            timesteps[: block.given.shape[2]] = [given_level] * block.given.shape[2]
        return Clip(block.index * self.config.block_frames, latents, timesteps, block.text)

    def _noised(self, block: Block, x0: Tensor, level: float, step: int) -> Tensor:
        if not level:
            return x0
        noise = self.noise(block.index, step, tuple(block.latents.shape))
        return add_noise(x0, noise[:, :, : x0.shape[2]], level)

    def _commit_later(self, clip: Clip) -> None:
        self._pending = clip
        self._remember(clip)

    def _remember(self, clip: Clip) -> None:
        frames = self.config.block_frames
        sinks, recent = window(self.config, clip.start + 2 * frames)
        self._committed = [
            kept
            for kept in (*self._committed, clip)
            if kept.start < sinks.stop or kept.start + frames > recent.start
        ]

    def _flush(self) -> None:
        commit, self._pending = self._pending, None
        if commit:
            with torch.no_grad():
                self.denoiser(self._cache, commit=commit)

    def _start_cache(self, block: Block, new_cache: Callable[[], Cache]) -> None:
        """A new cache, holding the sinks and the window as they look under this block's text."""
        self._cache, self._pending = new_cache(), None
        for clip in self._committed:
            self._flush()
            self._pending = replace(clip, text=block.text)


def _overlay(first_frames: Tensor, latents: Tensor) -> Tensor:
    return torch.cat([first_frames, latents[:, :, first_frames.shape[2] :]], 2)
