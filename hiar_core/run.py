"""One video's inputs, checked, and the stages that they set up."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import torch
from torch import Tensor

from .block import Block, starting_blocks
from .cache import RingCache
from .compilation import compiled_halves
from .config import SamplerConfig
from .denoiser import Denoiser
from .flow import Noise
from .geometry import CHANNELS, PATCH
from .memory import Workload
from .placement import Share
from .rings import Ferry, Rings
from .stage import Stage
from .timeline import Timeline
from .wan.attention import choose_kernel, prioritised
from .wan.layer import EAGER
from .wan.transformer import WanTransformer

Link = Callable[[Iterable[Block]], Generator[Block, None, None]]


@dataclass(frozen=True)
class Cell:
    """One step that one block has just taken."""

    block: int
    step: int
    blocks: int | None
    """In the whole video; None if it is endless."""
    steps: int
    slot: int
    """The position of its device among the run's devices."""
    estimate: Tensor
    """The block's x0 estimate, [B, 16, block_frames, h, w], on that device."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """See `stream` for the fields."""

    work: Workload
    timeline: Timeline
    noise: Noise
    prefix: Tensor | None = None
    source: Tensor | None = None
    negative: Tensor | None = None
    compile: bool = False
    attention: str = "auto"

    def __post_init__(self) -> None:
        length = self.work.shape[0]
        for text in self.timeline.texts:
            self._check_text(text)
        if self.work.config.guidance != 1:
            if self.negative is None:
                raise ValueError("guidance other than 1 needs a negative prompt")
            self._check_text(self.negative)
        if self.prefix is not None:
            self._check_latents("prefix", self.prefix)
            if length is not None and self.prefix.shape[2] > length:
                raise ValueError(
                    f"the length counts the prefix, but the prefix has {self.prefix.shape[2]} "
                    f"latent frames and the length is {length}"
                )
        if self.source is not None:
            self._check_latents("source", self.source)
            if length is None or self.source.shape[2] < length:
                raise ValueError(
                    f"the source video has {self.source.shape[2]} latent frames: ask for no more"
                )

    def _check_text(self, text: Tensor) -> None:
        a = self.work.architecture
        if text.ndim != 3 or text.shape[0] not in (1, self.work.batch):
            expected = f"[{self.work.batch} or 1, tokens, {a.text_dim}]"
            raise ValueError(f"text must be {expected}; got {list(text.shape)}")
        if text.shape[2] != a.text_dim:
            raise ValueError(
                f"the prompt was encoded {text.shape[2]} wide, but this model reads {a.text_dim}. "
                "Wan models need umT5-XXL (umt5_xxl_fp8_e4m3fn_scaled.safetensors, loaded as type "
                "wan); the demo model needs its own vocabulary."
            )
        if text.shape[1] > a.text_len:
            raise ValueError(f"text has {text.shape[1]} tokens: cut it to {a.text_len}")
        if not text.isfinite().all():
            raise ValueError("the prompt holds NaN or infinity: run the text encoder in bfloat16")

    def _check_latents(self, name: str, latents: Tensor) -> None:
        batch, (_, height, width) = self.work.batch, self.work.shape
        shape = list(latents.shape)
        if (
            len(shape) != 5
            or shape[0] not in (1, batch)
            or [shape[1], *shape[3:]] != [CHANNELS, height, width]
        ):
            raise ValueError(
                f"{name} must be [{batch} or 1, {CHANNELS}, frames, {height}, {width}]; got {shape}"
            )
        if not latents.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")

    @property
    def clean_end(self) -> int:
        """Blocks before this one are made under clean context by the first device, or given."""
        config = self.work.config
        if not config.clean_blocks or config == config.for_clean_blocks():
            return 0
        given = 0 if self.prefix is None else self.prefix.shape[2] // config.block_frames
        return given + config.clean_blocks

    def blocks(self) -> Iterator[Block]:
        work = self.work
        for block in starting_blocks(
            work.config, self.timeline, work.batch, work.shape, self.noise, self.prefix, self.source
        ):
            self._check_text(block.text)  # it may have been changed since the run began
            yield block

    def link(self, model: WanTransformer, share: Share, on_step: Callable[[Cell], None]) -> Link:
        """Warm up a device, and return its part of the run: blocks in, the same blocks out."""
        work, plan = self.work, share.plan
        denoiser = self._denoiser(model)
        kernel = denoiser.kernel

        def through(blocks: Iterable[Block]) -> Generator[Block, None, None]:
            ferry = Ferry(model.device)

            def stage(config: SamplerConfig, steps: range) -> Callable[[Block], Block]:
                def new_cache() -> RingCache:
                    return RingCache(config, Rings(work.slots, plan.host_layers, ferry), kernel)

                def report(block: Block, step: int) -> None:
                    step += work.config.steps - config.steps  # clean blocks may take extra steps
                    if step >= 0 and block.estimate is not None:
                        grid = (work.blocks, work.config.steps)
                        on_step(Cell(block.index, step, *grid, share.slot, block.estimate))

                cached = new_cache if work.slots else None
                take = Stage(denoiser, config, steps, self.noise, cached, work.fuse, on_step=report)
                return lambda block: _handed_on(take(block), steps[-1], model.dtype)

            if self.clean_end and share.stages[0].start == 0:
                clean, blocks = work.config.for_clean_blocks(), iter(blocks)
                made = list(map(stage(clean, range(clean.steps)), islice(blocks, self.clean_end)))
                blocks = chain((replace(block, given=block.latents) for block in made), blocks)
            for steps in share.stages:
                blocks = map(stage(work.config, steps), blocks)
                if plan.order == "step_first" and (steps != share.stages[-1] or plan.decode_last):
                    blocks = list(blocks)  # which drops the stage, and its cache with it
            if plan.decode_last:
                del ferry
            yield from blocks

        return through

    def trimmed(self, block: Block) -> Tensor:
        """A finished block's latents, less any frames that only rounded the length up."""
        length = self.work.shape[0]
        if length is None:
            return block.latents
        return block.latents[:, :, : length - block.index * self.work.config.block_frames]

    def _denoiser(self, model: WanTransformer) -> Denoiser:
        work, config = self.work, self.work.config
        kernel = choose_kernel(
            self.attention, model.device, model.dtype, work.architecture.head_dim
        )
        halves = EAGER
        if self.compile:
            widths = [
                config.block_frames * n for n in ((1, 2) if work.fuse and work.slots else (1,))
            ]
            batch = work.batch * (1 if config.guidance == 1 else 2)
            with prioritised(kernel):
                halves = compiled_halves(
                    model, batch, widths, *(n // PATCH for n in work.shape[1:])
                )
        return Denoiser(
            model, kernel=kernel, halves=halves, guidance=config.guidance, negative=self.negative
        )


def _handed_on(block: Block, step: int, dtype: torch.dtype) -> Block:
    """Blocks wait in host memory, so a device's memory does not grow with the video."""
    block = block.to("cpu")
    if not block.latents.isfinite().all():
        advice = "Use bfloat16 or float32. " if dtype == torch.float16 else ""
        raise FloatingPointError(
            f"Block {block.index} came out of step {step + 1} with NaN or infinity. {advice}"
            "Turn off the fast mode and any LoRA; if it stays, download the checkpoint again."
        )
    return block
