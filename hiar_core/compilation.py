"""Compiled layer halves, checked against eager ones before a run relies on them."""

import logging
from functools import cache
from importlib.util import find_spec
from types import FunctionType

import torch

from .devices import matmul_rate
from .geometry import PATCH
from .wan.layer import EAGER, Halves, Text
from .wan.rope import rotation_table
from .wan.transformer import WanTransformer
from .workload import Workload

log = logging.getLogger(__name__)

TOLERANCE = 0.05  # far above bfloat16 or FP8 rounding, far below a wrong kernel
# Every size, device and pass width is a graph of its own, and a host lives through many.
RECOMPILE_LIMIT = 256
COMPILE_SECONDS = 25  # the transformer and the decoder, between a cold and a warm cache
GPU_SAVING = 0.2  # the share of an eager run that goes on moving activations about


def compiling_pays(work: Workload, device: torch.device, videos: int = 1) -> bool:
    """Whether the time saved would exceed the time to compile. On a CPU little is saved."""
    if device.type != "cuda" or find_spec("triton") is None:
        return False
    if work.blocks is None:
        return True
    flops = (
        videos * work.blocks * work.passes * work.pass_flops(work.slots or work.config.block_frames)
    )
    return GPU_SAVING * flops / matmul_rate(device, work.dtype) > COMPILE_SECONDS


@cache
def _own_copy(half: FunctionType, slot: int) -> FunctionType:
    """torch lists a function's graphs on its code object, and a thread that searches that list
    while another does can miss its graph and compile it again."""
    return FunctionType(half.__code__.replace(), half.__globals__, argdefs=half.__defaults__)


def compile_halves(slot: int = 0) -> Halves:
    """For one thread of a pipeline. Each shape compiles, unchecked, when it is first met."""
    halves = (_own_copy(half, slot) for half in (EAGER.before, EAGER.after))
    return Halves(*(torch.compile(half, dynamic=False) for half in halves))


@torch.no_grad()
def checked_halves(model: WanTransformer, work: Workload, slot: int) -> Halves:
    """Halves that are warmed up for every pass of `work`, or eager ones with a warning.

    All layers share the graphs, because weights are their inputs. Warming up here keeps
    compilation, which holds one process-wide lock, out of a pipeline's threads.
    """
    architecture, generator = model.architecture, torch.Generator().manual_seed(0)

    batch, rows, columns = work.model_batch, work.shape[1] // PATCH, work.shape[2] // PATCH

    def draw(*shape: int) -> torch.Tensor:
        values = torch.randn(*shape, architecture.dim, generator=generator, device="cpu")
        return values.to(model.device, model.dtype)

    try:
        halves = compile_halves(slot)
        for frames in {work.config.block_frames, work.widest_pass}:
            x, time = draw(batch, frames, rows * columns), draw(1, frames, 1, 6) / 4
            text = draw(batch, architecture.text_len)
            rotation = rotation_table(range(frames), rows, columns, architecture.head_dim, x.device)
            inputs = (x, time, text, rotation, Text(text), lambda q, k, v: q + k + v, 0)
            with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
                expected, got = (model.blocks[0](*inputs, h).float() for h in (EAGER, halves))
            error = float((got - expected).norm() / expected.norm())
            if not error < TOLERANCE:
                raise ArithmeticError(f"its result is off by {error:.2g}")
    except Exception as failure:  # no compiler, no Triton, an unsupported dtype, and so on
        log.warning("Compilation failed, so the transformer runs eagerly: %s", failure)
        return EAGER
    return halves
