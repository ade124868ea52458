"""Compiling a transformer's layers before a run, and whether that pays."""

from functools import cache, partial
from importlib.util import find_spec
from types import FunctionType

import torch

from ..base.devices import matmul_rate
from ..base.geometry import PATCH
from ..memory.workload import Workload
from ..wan.compilation import compiles_correctly
from ..wan.layer import EAGER, LayerFunctions, PromptCache
from ..wan.rope import rotation_table
from ..wan.transformer import WanTransformer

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
def _own_copy(function: FunctionType, copy: int) -> FunctionType:
    """The `copy`th duplicate of a function, with a code object of its own.

    torch lists a function's graphs on its code object, and a thread that searches that list while
    another does can miss its graph and compile it again.
    """
    code, defaults = function.__code__.replace(), function.__defaults__
    return FunctionType(code, function.__globals__, argdefs=defaults)


def compiled_functions(copy: int = 0) -> LayerFunctions:
    """Functions that compile, unchecked, for each new shape. Each thread needs its own `copy`."""
    functions = (_own_copy(function, copy) for function in (EAGER.before, EAGER.after))
    return LayerFunctions(*(torch.compile(function, dynamic=False) for function in functions))


@torch.no_grad()
def warmed_up(model: WanTransformer, work: Workload, copy: int) -> LayerFunctions:
    """Functions that are compiled and checked for every pass of `work`, or else the eager ones.

    All layers share the graphs, because weights are their inputs. Warming up here keeps
    compilation, which holds one process-wide lock, out of a pipeline's threads.
    """
    architecture, generator = model.architecture, torch.Generator().manual_seed(0)
    batch, rows, columns = work.model_batch, work.shape[1] // PATCH, work.shape[2] // PATCH
    functions = cache(partial(compiled_functions, copy))  # so that a failure here is caught too

    def draw(*shape: int) -> torch.Tensor:
        values = torch.randn(*shape, architecture.dim, generator=generator, device="cpu")
        return values.to(model.device, model.dtype)

    def passes_check(frames: int) -> bool:
        x, time = draw(batch, frames, rows * columns), draw(1, frames, 1, 6) / 4
        text = draw(batch, architecture.text_len)
        rotation = rotation_table(range(frames), rows, columns, architecture.head_dim, x.device)
        inputs = (x, time, text, rotation, PromptCache(text), lambda q, k, v: q + k + v, 0)
        layer = partial(model.blocks[0], *inputs)
        return compiles_correctly("transformer", lambda: layer(functions()), layer(EAGER))

    widths = {work.config.block_frames, work.widest_pass}
    return functions() if all(map(passes_check, widths)) else EAGER
