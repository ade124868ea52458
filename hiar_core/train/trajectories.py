"""`trajectories`: the teacher's ODE solutions, kept at the student's own levels."""

import logging
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..block import Block
from ..checkpoints import load_model
from ..config import SamplerConfig
from ..denoiser import Denoiser
from ..flow import seeded_noise
from ..geometry import CHANNELS
from ..stage import Stage
from ..wan.attention import choose_kernel
from ..wan.transformer import WanTransformer
from .budget import check_memory, solving_memory
from .cluster import Cluster
from .config import Solver, TrajectoriesConfig
from .data import Rows, open_prompts, saved_steps
from .encode import prompts_fingerprint
from .job import Job
from .store import Row, Store, fill

log = logging.getLogger(__name__)

SEED_STRIDE = 2**32  # so that sets made with neighbouring seeds share no noise


def trajectories(config: TrajectoriesConfig, cluster: Cluster) -> None:
    job, prompts = Job(config, cluster), open_prompts(config)
    count = config.count or len(prompts)
    make_trajectories(
        job, config.out, config.teacher, config.solver, prompts, count, config.micro_batch
    )
    log.info("%d trajectories are in %s", count, config.out)


def solve(
    teacher: WanTransformer,
    config: SamplerConfig,
    text: Tensor,
    negative: Tensor,
    noise: Tensor,
    saves: list[int],
) -> Tensor:
    """The states [B, saves, 16, F, h, w] after each of `saves` steps from `noise`."""
    kernel = choose_kernel("auto", teacher.device, teacher.dtype, teacher.architecture.head_dim)
    denoiser = Denoiser(teacher, kernel=kernel, guidance=config.guidance, negative=negative)
    states = {0: noise}

    def keep(block: Block, step: int) -> None:
        if step + 1 in saves:
            states[step + 1] = block.latents.cpu()

    whole = replace(config, block_frames=noise.shape[2], window_frames=noise.shape[2])
    # Euler steps draw no noise.
    Stage(denoiser, whole, range(config.steps), seeded_noise(0), None, on_step=keep)(
        Block(0, noise, text)
    )
    return torch.stack([states[step] for step in saves], 1)


def make_trajectories(
    job: Job, folder: Path, teacher: str, solver: Solver, prompts: Rows, count: int, at_once: int
) -> Store:
    """Beyond one for each prompt, the prompts repeat with new noise."""
    config, settings = job.config, solver.sampler()
    saves = saved_steps(settings, config.sampler)
    checkpoint = job.checkpoint(teacher)
    negative = cache(lambda: job.negative(prompts))

    @cache
    def model() -> WanTransformer:
        check_memory(job, solving_memory(job, checkpoint.architecture, settings, at_once, prompts))
        job.check_text(prompts, checkpoint.architecture)
        return load_model(checkpoint, job.device, job.dtype)

    def make(numbers: range) -> list[Row]:
        network, rows = model(), [prompts[number % len(prompts)] for number in numbers]
        draw = seeded_noise(config.seed * SEED_STRIDE + numbers[0])
        noise = draw(0, 0, (len(rows), CHANNELS, *config.shape))
        states = solve(network, settings, job.text(rows), job.text([negative()]), noise, saves)
        if not states.isfinite().all():
            raise FloatingPointError(f"{teacher} gave NaN or infinity: check its file")
        return list(map(Row, (row.prompt for row in rows), job.texts(rows), states))

    index = {
        "kind": "trajectories",
        "count": count,
        "shape": [len(saves), CHANNELS, *config.shape],
        "levels": [settings.levels[step] for step in saves],
        "source": prompts_fingerprint(prompts),
        "teacher": teacher,
        "solver": asdict(solver),
        "negative_prompt": job.negative_prompt,
        "seed": config.seed,
    }
    return fill(folder, job.cluster, index, make, negative, at_once)
