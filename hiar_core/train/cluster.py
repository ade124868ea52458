"""The processes of a run: one, with no process group, or those that torchrun started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import find_device

PATIENCE = timedelta(hours=2)  # ranks wait for one that downloads a model or decodes samples


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    size: int = 1
    node_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier()

    def mean(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values / self.size

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        return bool(self.mean(torch.tensor(float(flag), device=self.device)))

    def shards(self, sharding: str) -> int:
        """The ranks that share one copy of the weights."""
        return self.node_size if sharding == "hybrid" and self.node_size > 1 else self.size

    @cache  # noqa: B019  (a process has one cluster)
    def mesh(self, sharding: str) -> Any:
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

        shards = self.shards(sharding)
        if shards == self.size:
            # For this case torch 2.8's init_device_mesh would swap gloo for NCCL, present or not.
            return DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        shape, names = (self.size // shards, shards), ("replicate", "shard")
        return init_device_mesh(self.device.type, shape, mesh_dim_names=names)


def whole(tensor: Any) -> Tensor:
    """A sharded tensor gathered, which every rank must ask for; any other as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@contextmanager
def joined(device_name: str | None) -> Iterator[Cluster]:
    device, size = find_device(device_name), int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield Cluster(device)
        return
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    if device.type == "cuda":
        device = find_device(f"cuda:{local_rank}")
        torch.cuda.set_device(device)
    if rank:
        logging.getLogger(__name__.partition(".")[0]).setLevel(logging.WARNING)
    nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group("nccl" if nccl else "gloo", timeout=PATIENCE)
    try:
        yield Cluster(device, rank, size, int(os.environ["LOCAL_WORLD_SIZE"]))
    finally:
        dist.destroy_process_group()
