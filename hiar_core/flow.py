"""The flow's maths and its noise. A timestep t in 0..1000 is the noise level s = t / 1000."""

from collections.abc import Callable
from hashlib import blake2b

import torch
from torch import Tensor

Noise = Callable[[int, int, tuple[int, ...]], Tensor]
"""(block, step, shape) to the noise in that block's input at that step."""


def add_noise(x0: Tensor, noise: Tensor, timestep: float | Tensor) -> Tensor:
    return torch.lerp(x0, noise.to(x0), timestep / 1000)


def estimate_x0(x: Tensor, velocity: Tensor, timestep: float | Tensor) -> Tensor:
    return x - timestep / 1000 * velocity.to(x.dtype)


def euler_step(x: Tensor, velocity: Tensor, timestep: float, next_timestep: float) -> Tensor:
    return torch.add(x, velocity, alpha=(next_timestep - timestep) / 1000)


def guide(velocities: Tensor, guidance: float) -> Tensor:
    """Classifier-free guidance, from a double batch: under the prompt, then under the negative."""
    prompted, negative = velocities.chunk(2)
    return torch.lerp(negative, prompted, guidance)


def keyed_generator(*key: object) -> torch.Generator:
    """A CPU generator that is a pure function of `key`."""
    digest = blake2b(repr(key).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def seeded_noise(seed: int, continues: int = 0) -> Noise:
    """Noise that is the same on any device and in any order. Batch item i uses seed + i.

    `continues` is the frame count of a video file that the run carries on. Blocks count from that
    file's last window, so without it each continuation would replay the one before.
    """

    def noise(block: int, step: int, shape: tuple[int, ...]) -> Tensor:
        keys = (keyed_generator(int(seed) + i, continues + block, step) for i in range(shape[0]))
        return torch.stack(
            [torch.randn(shape[1:], generator=k, dtype=torch.float32, device="cpu") for k in keys]
        )

    return noise
