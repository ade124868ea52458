"""How a model's weights are divided among the ranks."""

from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..runtime.world import World


def shard_count(world: World, sharding: str) -> int:
    """How many ranks share one copy of the weights."""
    on_this_node = len(world.node_devices)
    return on_this_node if sharding == "hybrid" and on_this_node > 1 else world.size


@cache
def device_mesh(world: World, sharding: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    shards = shard_count(world, sharding)
    if shards == world.size:
        # For this case torch 2.8's init_device_mesh would swap gloo for NCCL, present or not.
        return DeviceMesh.from_group(dist.group.WORLD, world.device.type)  # type: ignore[arg-type]
    shape, names = (world.size // shards, shards), ("replicate", "shard")
    return init_device_mesh(world.device.type, shape, mesh_dim_names=names)


def whole(tensor: Any) -> Tensor:
    """A sharded tensor gathered, which every rank must ask for; any other as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
