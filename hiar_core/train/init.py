"""`init`: regress the causal student on the teacher's trajectories."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime.world import World
from .attention import causal
from .budget import check_memory, training_memory
from .config import InitConfig
from .data import open_trajectories
from .draws import Draws
from .loop import Objective, Training
from .losses import by_frame, ode_regression
from .networks import velocity


def init(config: InitConfig, world: World) -> None:
    if config.trajectories is None:
        raise ValueError("init needs --trajectories FOLDER, from the command of that name")
    sampler = config.sampler
    data, saved_levels = open_trajectories(config.trajectories, config, sampler.steps)
    if saved_levels[-1]:
        raise ValueError(f"{config.trajectories} stops short of the clean video: make whole ones")
    run = Training(config, world, "initialisation")
    check_memory(run, training_memory(run, config, run.micro_batch, [run.architecture]))
    run.prepare([data])
    student = run.student()
    levels = torch.tensor(sampler.levels, device=run.device)

    def losses(draws: Draws) -> Iterator[tuple[str, Tensor, float]]:
        rows = [data[number] for number in draws.rows("trajectories", len(data))]
        saved = run.latents(rows)
        steps = draws.by_block("level", len(levels), config.frames, sampler.block_frames)
        if config.first_frame:
            steps[draws.chance("first frame", config.first_frame), 0] = sampler.steps
        picks = torch.where(steps == sampler.steps, saved.shape[1] - 1, steps)
        states = saved.take_along_dim(by_frame(picks)[:, None], 1)[:, 0]
        network = velocity(student.model, run.text(rows), causal(sampler))
        yield "regression", ode_regression(network, states, levels[steps], saved[:, -1]), 1

    run.train(Objective(student, losses))
