"""The same stages across processes: blocks pass from rank to rank over torch.distributed."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .block import Block
from .pipeline import QUEUE_BLOCKS
from .placement import Placement
from .run import Cell, Run
from .wan.transformer import WanTransformer
from .worker import Worker


def relay(
    run: Run,
    model: WanTransformer,
    placement: Placement,
    ranks: Sequence[int],
    on_step: Callable[[Cell], None],
) -> Generator[Tensor, None, None]:
    """This rank's part of a run; `ranks` has the rank in each of the placement's slots.

    Every rank makes the same records from the same inputs, so only latents travel. The rank that
    decodes yields the finished blocks, and hears of the other ranks' steps as each block arrives.
    """
    slot, work = ranks.index(dist.get_rank()), run.work
    route = list(dict.fromkeys([*(s.slot for s in placement.shares), placement.decode_slot]))
    if slot not in route:
        return
    position = route.index(slot)
    wire = model.device if dist.get_backend() == "nccl" else torch.device("cpu")
    blocks: Iterable[Block] = run.blocks()
    if position > 0:
        blocks = _received(blocks, ranks[route[position - 1]], wire, run.clean_end)
    if position < len(placement.shares):
        blocks = Worker(run, model, placement.shares[position], on_step)(blocks)
    if slot != placement.decode_slot:
        _send(blocks, ranks[route[position + 1]], wire)
        return
    for block in blocks:
        for share in placement.shares[:position] if block.index >= run.given_blocks else []:
            for step in share.steps:
                on_step(
                    Cell(
                        block.index, step, work.blocks, work.config.steps, share.slot, block.latents
                    )
                )
        yield run.trimmed(block)


def _received(
    records: Iterable[Block], peer: int, wire: torch.device, clean_end: int
) -> Iterator[Block]:
    def arrived(block: Block, request: Any) -> Block:
        with _connection_to(peer):
            request.wait()
        latents = block.latents.cpu()
        given = latents if block.index < clean_end else block.given
        return replace(block, latents=latents, given=given)

    # One receive is posted ahead, so the next block arrives while this one is worked on.
    posted: deque[tuple[Block, Any]] = deque()
    for record in records:
        buffer = torch.empty(record.latents.shape, dtype=record.latents.dtype, device=wire)
        with _connection_to(peer):
            posted.append((replace(record, latents=buffer), dist.irecv(buffer, peer)))
        if len(posted) > 1:
            yield arrived(*posted.popleft())
    while posted:
        yield arrived(*posted.popleft())


def _send(blocks: Iterable[Block], peer: int, wire: torch.device) -> None:
    in_flight: deque[tuple[Any, Tensor]] = deque()
    for block in blocks:
        latents = block.latents.to(wire).contiguous()
        with _connection_to(peer):
            in_flight.append((dist.isend(latents, peer), latents))
            if len(in_flight) > QUEUE_BLOCKS:
                in_flight.popleft()[0].wait()
    with _connection_to(peer):
        for request, _ in in_flight:
            request.wait()


@contextmanager
def _connection_to(peer: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"rank {dist.get_rank()} lost rank {peer}, whose own message gives the cause"
        ) from error
