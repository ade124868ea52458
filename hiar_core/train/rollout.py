"""The student's own video: the sampler's stages, stopped after an exit step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..block import starting_blocks
from ..cache import Cache, RingCache
from ..config import SamplerConfig
from ..denoiser import Denoiser
from ..flow import Noise
from ..rings import Ferry, Rings
from ..stage import Stage
from ..timeline import Timeline
from ..wan.attention import SDPA, prioritised
from ..wan.transformer import WanTransformer
from .history import History
from .networks import fastest_kernel


def rollout(
    model: WanTransformer,
    config: SamplerConfig,
    text: Tensor,
    shape: tuple[int, int, int],
    noise: Noise,
    exits: Sequence[int],
    grad_from: float = math.inf,
) -> Tensor:
    """Each block's x0 estimate at its exit step: [B, 16, frames, h, w].

    Args:
        exits: one for each block. They may differ only under clean context.
        grad_from: from this block on, the pass at the exit step records gradients.
    """
    denoiser, kernel = Denoiser(model), fastest_kernel(model)
    blocks = list(starting_blocks(config, Timeline(text), len(text), shape, noise))
    slots = min(config.window_frames, len(blocks) * config.block_frames)

    def ring() -> Cache:
        return RingCache(config, Rings(slots, 0, Ferry(model.device)), kernel)

    for steps in config.stages:
        if steps.start > max(exits):
            break
        # Stages without gradient are the sampler's in full, with its ring and its fused commits.
        learns = max(exits) in steps and grad_from < len(blocks)
        new_cache = (lambda: History(config)) if learns else ring
        stage = Stage(denoiser, config, steps, noise, new_cache, fuse=not learns)
        with prioritised(SDPA if learns else kernel):
            for index, exit_step in enumerate(exits):
                stage.steps = range(steps.start, min(steps.stop, exit_step + 1))
                stage.grad_step = exit_step if learns and index >= grad_from else None
                blocks[index] = stage(blocks[index])
    return torch.cat([block.estimate for block in blocks if block.estimate is not None], 2)
