"""The devices that make a command's videos: those of this process, or ranks under torchrun."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..config import Order
from ..devices import find_device, free_memory, matmul_rate
from ..placement import Placement, free_after_weights, place
from ..workload import Workload

T = TypeVar("T")

# A lost peer is noticed at once; this only bounds the wait for one that downloads or compiles.
TIMEOUT = timedelta(hours=2)


@dataclass
class Crew:
    devices: list[torch.device]
    """This process's own."""
    ranks: list[int] | None = None
    """Under torchrun, the ranks of this one's pipeline."""
    neighbours: Sequence[torch.device] = ()
    """Under torchrun, the device of each rank on this machine."""

    @property
    def leads(self) -> bool:
        """Whether this process speaks for the whole command."""
        return self.ranks is None or dist.get_rank() == 0

    def split(self, jobs: Sequence[T], stages: int) -> Sequence[T]:
        """Form as many pipelines as the ranks and the jobs allow, and give this one's jobs."""
        if self.ranks is None:
            return jobs
        world = dist.get_world_size()
        count = max(1, min(len(jobs), world // stages))
        teams = [range(i * world // count, (i + 1) * world // count) for i in range(count)]
        team = next(i for i, ranks in enumerate(teams) if dist.get_rank() in ranks)
        self.ranks = list(teams[team])
        if stages == 1 and len(jobs) > 1:  # no pipeline, so ranks beyond the jobs have no part
            leader, self.ranks = self.ranks[0], [dist.get_rank()]
            return jobs[team::count] if leader == dist.get_rank() else []
        return jobs[team::count]

    def place(self, work: Workload, weights: int, order: Order, offload: bool | None) -> Placement:
        if self.ranks is None:
            room = free_after_weights(self.devices, weights)
            return place(work, self.devices, room, order=order, offload=offload)
        (device,) = self.devices
        speed = matmul_rate(device, work.dtype) if device.type == "cuda" else 1.0
        own = free_memory(device) // self.neighbours.count(device) - weights
        host = free_memory(torch.device("cpu")) // len(self.neighbours)
        devices, free, speeds, hosts = zip(*self.gathered((device, own, speed, host)), strict=True)
        return place(
            work, devices, free, order=order, offload=offload, speeds=speeds, host_free=min(hosts)
        )

    def denoising_devices(self, placement: Placement) -> list[torch.device]:
        """Those of this process that take steps."""
        shares = placement.shares
        return [s.device for s in shares if not self.ranks or self.ranks[s.slot] == dist.get_rank()]

    def decode_device(self, placement: Placement) -> torch.device | None:
        """None on a rank that leaves decoding and writing to another."""
        if self.ranks is None:
            return self.devices[placement.decode_slot]
        return self.devices[0] if self.ranks[placement.decode_slot] == dist.get_rank() else None

    def as_decoder_sees(self, placement: Placement, value: T) -> T:
        """The `value` of the rank that writes, which may be alone in seeing the output folder."""
        return value if self.ranks is None else self.gathered(value)[placement.decode_slot]

    def gathered(self, value: T) -> list[T]:
        """Each rank's `value`, in this pipeline. Every rank of every pipeline must call it."""
        if self.ranks is None:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return [values[rank] for rank in self.ranks]


@contextmanager
def assemble(names: Sequence[str], backend: str) -> Iterator[Crew]:
    """Under torchrun each rank takes one of the named devices, or else a GPU of its own."""
    devices = [find_device(part) for name in names for part in name.split(",") if part]
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Crew(devices or [find_device()])
        return
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    choices = devices or gpus or [find_device()]
    local = [choices[i % len(choices)] for i in range(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))]
    device = local[int(os.environ.get("LOCAL_RANK", 0))]
    own_gpu = device.type == "cuda" and len(set(local)) == len(local)
    if backend == "nccl" and not (dist.is_nccl_available() and own_gpu):
        raise ValueError("NCCL needs Linux and a GPU for each rank: use --backend gloo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=TIMEOUT)
    yield Crew([device], list(range(dist.get_world_size())), local)
    dist.destroy_process_group()  # not after a failure, when it could wait for lost peers
