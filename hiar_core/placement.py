"""Which device takes which steps, and which one decodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from . import memory
from .codec import DecoderMemory
from .config import Order, check_choice
from .devices import device_name, free_memory, matmul_rate
from .memory import Plan
from .workload import Workload

DECODER_COST = 1.5
"""Decoding's time in stages, for a decoder that takes as much memory as a cache. Time follows
memory closely enough: beside a 1.3B stage this gives 0.8 for the Wan VAE and 0.1 for TAEHV."""
OFFLOAD_COST = 1.1
"""Enough to prefer, of two equal devices, the one that holds its caches itself."""


@dataclass(frozen=True)
class Share:
    """One device's part of a run."""

    slot: int
    """The device's position in the list that was given."""
    device: torch.device
    stages: list[range]
    plan: Plan

    @property
    def steps(self) -> range:
        return range(self.stages[0].start, self.stages[-1].stop)

    def __str__(self) -> str:
        first, last = self.steps.start + 1, self.steps.stop
        steps = f"step {first}" if first == last else f"steps {first}-{last}"
        return f"{self.device}: {steps}, {self.plan}"


@dataclass(frozen=True)
class Placement:
    shares: list[Share]
    """In the order that blocks pass through them. The device that decodes is never earlier."""
    decode_slot: int

    def __str__(self) -> str:
        return "\n".join(map(str, self.shares))


def place(
    work: Workload,
    devices: Sequence[torch.device],
    free: Sequence[int],
    *,
    order: Order = "auto",
    offload: bool | None = None,
    speeds: Sequence[float] | None = None,
    host_free: int | None = None,
) -> Placement:
    """Share out the stages so that the busiest device is as little busy as memory allows.

    Args:
        free: each device's bytes once the weights are on it.
        order: matters on one device only; several always form a pipeline.
        speeds: relative rates of the devices, measured here if they are of different kinds.
        host_free: the host memory that each may use; by default an equal part of what is free.
    """
    _check(work, order, len(devices))
    stages = work.config.stages
    host = free_memory(torch.device("cpu")) // len(devices) if host_free is None else host_free

    def plan(slot: int, decodes: bool, count: int | None) -> Plan:
        on_cpu = devices[slot].type == "cpu"
        # In a pipeline the decoder has a thread of its own, and works during the passes.
        decoder = work.decoder if count is None else DecoderMemory(decodes * sum(work.decoder))
        return memory.plan(
            replace(work, decoder=decoder),
            free[slot],
            host,
            order=order if count is None and len(stages) > 1 else "block_first",
            stages=count,
            offload=bool(offload) if on_cpu else offload,
        )

    if len(devices) == 1:
        return Placement([Share(0, devices[0], stages, plan(0, True, None))], 0)

    rates = speeds or _speeds(devices, work.dtype)
    decoding = DECODER_COST * sum(work.decoder) / (work.cache_bytes or math.inf)

    def load(slot: int, decodes: bool, count: int) -> float:
        """The time that the device spends on a block; infinite if that does not fit."""
        if not count:
            return decodes * decoding / rates[slot]
        try:
            offloaded = plan(slot, decodes, count).host_layers
        except MemoryError:
            return math.inf
        return (count * (OFFLOAD_COST if offloaded else 1) + decodes * decoding) / rates[slot]

    def deal(decode_slot: int) -> tuple[float, list[int], int]:
        counts = [0] * len(devices)
        for _ in stages:
            loads = [load(slot, slot == decode_slot, n + 1) for slot, n in enumerate(counts)]
            counts[loads.index(min(loads))] += 1
        busiest = max(load(slot, slot == decode_slot, n) for slot, n in enumerate(counts))
        return busiest, counts, decode_slot

    decoders = [slot for slot in range(len(devices)) if free[slot] >= sum(work.decoder)] or [0]
    _, counts, decode_slot = min(map(deal, reversed(decoders)), key=lambda dealt: dealt[0])
    shares = []
    for slot in sorted(range(len(devices)), key=lambda slot: slot == decode_slot):
        if count := counts[slot]:
            taken, stages = stages[:count], stages[count:]
            shares.append(Share(slot, devices[slot], taken, plan(slot, slot == decode_slot, count)))
    return Placement(shares, decode_slot)


def free_after_weights(
    devices: Sequence[torch.device], weight_bytes: int, loaded: Sequence[torch.device] = ()
) -> list[int]:
    """What `place` needs as `free`. A device that is named twice shares its weights and memory."""
    return [
        (free_memory(device) - (0 if device in loaded else weight_bytes)) // devices.count(device)
        for device in devices
    ]


def _check(work: Workload, order: Order, devices: int) -> None:
    check_choice("order", order, Order)
    config = work.config
    if not devices:
        raise ValueError("devices is empty: name at least one, or leave it out")
    if config.bidirectional and devices > 1:
        raise ValueError("a bidirectional model has no blocks to pipeline: use one device")
    if config.context == "clean" and (devices > 1 or order == "step_first"):
        what = "has no pipeline" if devices > 1 else "cannot run in the order step_first"
        raise ValueError(
            f"context 'clean' {what}, because every step of a block waits for the last step of "
            "the block before. Use one device in the order block_first, or context 'matched' "
            "(HiAR's) or 'estimate'."
        )
    if order == "step_first" and work.blocks is None:
        raise ValueError("an endless run never finishes its first step: use the order block_first")


def _speeds(devices: Sequence[torch.device], dtype: torch.dtype) -> list[float]:
    kinds = [device_name(device) for device in devices]
    if len(set(kinds)) == 1:
        return [1.0] * len(devices)
    rates = {
        kind: matmul_rate(d, dtype) for kind, d in dict(zip(kinds, devices, strict=True)).items()
    }
    return [rates[kind] for kind in kinds]
