"""Compiled layer halves, checked against eager ones before a run relies on them."""

import logging
from collections.abc import Iterable

import torch

from .wan.layer import EAGER, Halves, Text
from .wan.rope import rotation_table
from .wan.transformer import WanTransformer

log = logging.getLogger(__name__)

TOLERANCE = 0.05  # far above bfloat16 or FP8 rounding, far below a wrong kernel
# Every size, device and pass width is a graph of its own, and a host lives through many.
RECOMPILE_LIMIT = 256


@torch.no_grad()
def compiled_halves(
    model: WanTransformer, batch: int, widths: Iterable[int], rows: int, columns: int
) -> Halves:
    """Halves warmed up for passes of each width in latent frames, or eager ones with a warning.

    All layers share the graphs, because weights are their inputs. Warming up here keeps
    compilation, which holds one process-wide lock, out of a pipeline's threads.
    """
    architecture, generator = model.architecture, torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        values = torch.randn(*shape, architecture.dim, generator=generator, device="cpu")
        return values.to(model.device, model.dtype)

    try:
        halves = Halves(*(torch.compile(f, dynamic=False) for f in (EAGER.before, EAGER.after)))
        for frames in widths:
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
