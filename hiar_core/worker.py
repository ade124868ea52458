"""One device's part of a run: its stages, joined in the order that its plan says."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import torch

from .block import Block
from .cache import RingCache
from .compilation import checked_halves
from .config import SamplerConfig
from .denoiser import Denoiser
from .placement import Share
from .rings import Ferry, Rings
from .run import Cell, Run
from .stage import Stage
from .wan.attention import choose_kernel, prioritised
from .wan.layer import EAGER
from .wan.transformer import WanTransformer


class Worker:
    """Making one warms its device up. Calling it passes blocks through its stages."""

    def __init__(
        self, run: Run, model: WanTransformer, share: Share, on_step: Callable[[Cell], None]
    ) -> None:
        self.share = share
        self._run, self._dtype, self._on_step = run, model.dtype, on_step
        self._began = 0.0
        work = run.work
        kernel = choose_kernel(run.attention, model.device, model.dtype, work.architecture.head_dim)
        with prioritised(kernel):
            halves = checked_halves(model, work, share.slot) if run.compile else EAGER
        self._denoiser = Denoiser(
            model,
            kernel=kernel,
            halves=halves,
            guidance=work.config.guidance,
            negative=run.negative,
        )

    def __call__(self, blocks: Iterable[Block]) -> Generator[Block, None, None]:
        run, config, plan = self._run, self._run.work.config, self.share.plan
        through = partial(self._through, Ferry(self._denoiser.device))
        if run.clean_end and self.share.steps.start == 0:
            clean, blocks = config.for_clean_blocks(), iter(blocks)
            made = list(through(clean, range(clean.steps), islice(blocks, run.clean_end)))
            blocks = chain((replace(block, given=block.latents) for block in made), blocks)
        for steps in self.share.stages:
            blocks = through(config, steps, blocks)
            last = steps == self.share.stages[-1]
            if plan.order == "step_first" and (plan.decode_last or not last):
                blocks = _drained(blocks, finished=last)
        del through  # the ferry's rings go with the last stage too
        yield from blocks

    def _through(
        self, ferry: Ferry, config: SamplerConfig, steps: range, blocks: Iterable[Block]
    ) -> Generator[Block, None, None]:
        work = self._run.work

        def new_cache() -> RingCache:
            rings = Rings(work.slots, self.share.plan.host_layers, ferry)
            return RingCache(config, rings, self._denoiser.kernel)

        def report(block: Block, step: int) -> None:
            step += work.config.steps - config.steps  # clean blocks may take extra steps first
            if step >= 0 and block.estimate is not None:
                grid = (block.index, step, work.blocks, work.config.steps)
                self._on_step(Cell(*grid, self.share.slot, block.estimate, self._began))
                self._began = time.perf_counter()

        cached = new_cache if work.slots else None
        stage = Stage(
            self._denoiser, config, steps, self._run.noise, cached, work.fuse, on_step=report
        )
        for block in blocks:
            self._began = time.perf_counter()
            # Blocks wait in host memory, so a device's memory does not grow with the video.
            block = stage(block).to("cpu")
            _check_finite(block, steps[-1], self._dtype)
            yield block


def _drained(blocks: Iterable[Block], finished: bool) -> Iterator[Block]:
    """Run a stage to its end, which frees its cache, and let go of each block as it is taken.

    Blocks that are `finished` still come out after a cancel or a failure, ahead of its error.
    """
    waiting: deque[Block] = deque()
    try:
        waiting.extend(blocks)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they hold the cache
        yield from waiting if finished else ()
        raise
    while waiting:
        yield waiting.popleft()


def _check_finite(block: Block, step: int, dtype: torch.dtype) -> None:
    if not block.latents.isfinite().all():
        advice = "Use bfloat16 or float32. " if dtype == torch.float16 else ""
        raise FloatingPointError(
            f"Block {block.index} came out of step {step + 1} with NaN or infinity. {advice}"
            "Turn off the fast mode and any LoRA; if it stays, download the checkpoint again."
        )
