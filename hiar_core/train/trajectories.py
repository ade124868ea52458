"""`trajectories`: the teacher's ODE solutions, kept at the student's own levels."""

import logging
from dataclasses import asdict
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
from ..wan.transformer import WanTransformer
from .budget import check_memory, solving_memory
from .cluster import Cluster
from .config import TrajectoriesConfig
from .data import Rows, open_prompts, saved_steps
from .encode import prompts_fingerprint
from .groups import Solver
from .job import Job
from .networks import fastest_kernel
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
    kernel = fastest_kernel(teacher)
    denoiser = Denoiser(teacher, kernel=kernel, guidance=config.guidance, negative=negative)
    states = {0: noise}

    def keep(block: Block, step: int) -> None:
        if step + 1 in saves:
            states[step + 1] = block.latents.cpu()

    # Euler steps draw no noise, and a clip of one block needs no cache.
    stage = Stage(denoiser, config, range(saves[-1]), seeded_noise(0), None, on_step=keep)
    stage(Block(0, noise, text))
    return torch.stack([states[step] for step in saves], 1)


def make_trajectories(
    job: Job,
    folder: Path,
    teacher: str,
    solver: Solver,
    prompts: Rows,
    count: int,
    at_once: int,
    steps: int | None = None,
) -> Store:
    """Beyond one for each prompt, the prompts repeat with new noise.

    With `steps`, the solver stops once it has covered that many of the student's.
    """
    config, settings = job.config, solver.sampler()
    saves = saved_steps(settings, config.sampler)[: steps and steps + 1]
    architecture, _ = job.describe(teacher)
    check_memory(job, solving_memory(job, architecture, settings, at_once))
    negative = cache(lambda: job.negative(prompts))

    @cache
    def model() -> WanTransformer:
        job.check_text(prompts, architecture)
        return load_model(teacher, job.device, job.dtype)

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
