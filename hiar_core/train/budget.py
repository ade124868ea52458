"""A rank's memory, estimated before any weights load."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..config import SamplerConfig
from ..devices import free_memory, readable_size
from ..memory import HEADROOM, parameter_count
from ..wan.transformer import Architecture
from ..workload import Workload
from .config import DistillConfig, TrainConfig
from .job import Job

log = logging.getLogger(__name__)

Budget = dict[str, int]


def check_memory(job: Job, budget: Budget) -> None:
    total, free = sum(budget.values()), free_memory(job.device)
    parts = ", ".join(f"{name} {readable_size(size)}" for name, size in budget.items() if size)
    summary = f"about {readable_size(total)} a rank ({parts}), and {readable_size(free)} is free"
    if total > free * HEADROOM and job.config.check_memory:
        whole = isinstance(job.config, TrainConfig) and not job.config.lora_rank
        ways = "more GPUs, adapters (the config hiar-lora), or " if whole else ""
        raise MemoryError(
            f"This run needs {summary} on {job.device}. Use {ways}a smaller --size, --frames or "
            "--micro-batch. To try all the same, add --no-check-memory."
        )
    log.info("Memory: %s on %s", summary, job.device)


def _work(job: Job, architecture: Architecture, config: SamplerConfig, batch: int) -> Workload:
    shape = job.config.shape
    return Workload(
        architecture=architecture, dtype=job.dtype, config=config, shape=shape, batch=batch
    )


def _whole_clip(job: Job, architecture: Architecture, batch: int, guidance: float = 1) -> Workload:
    return _work(job, architecture, SamplerConfig(bidirectional=True, guidance=guidance), batch)


def solving_memory(job: Job, teacher: Architecture, settings: SamplerConfig, batch: int) -> Budget:
    work = _whole_clip(job, teacher, batch, settings.guidance)
    return {
        "weights": parameter_count(teacher) * job.dtype.itemsize,
        "activations": work.pass_bytes + work.text_bytes,
    }


def adapter_count(a: Architecture, rank: int) -> int:
    return a.layers * rank * (8 * 2 * a.dim + 2 * (a.dim + a.ffn_dim))


def _graph(job: Job, config: TrainConfig, a: Architecture, batch: int) -> tuple[int, int]:
    """What a clip's pass keeps for the backward pass, and what that needs on top at its peak."""
    unit = _whole_clip(job, a, batch).pass_bytes // (2 * a.ffn_dim + 6 * a.dim)
    layer = unit * (4 * a.ffn_dim + 24 * a.dim)
    if config.activation_checkpointing:
        return a.layers * a.dim * unit, layer
    return a.layers * layer, 0


def training_memory(
    job: Job,
    config: TrainConfig,
    batch: int,
    trained: Sequence[Architecture],
    teacher: Architecture | None = None,
) -> Budget:
    """`trained` is the student, and then the critic if there is one."""
    cluster, width = job.cluster, job.dtype.itemsize
    frozen = [teacher] if teacher else []
    counts = list(map(parameter_count, trained))
    if config.lora_rank:
        counts = [adapter_count(a, config.lora_rank) for a in trained]
        frozen += trained[:1] if shares_teacher(config, cluster.size) else trained
    # A master and two moments, and on one device the copy in the compute dtype.
    copy = width if width < 4 and cluster.size == 1 else 0
    state = sum(counts) * (12 + copy) + counts[0] * 4 * bool(config.ema) + max(counts) * (4 + copy)
    weights = state + sum(map(parameter_count, frozen)) * width
    weights //= cluster.shards(config.sharding)
    if cluster.size > 1:  # the layer in use and the next, gathered
        weights += (
            2 * width * max(parameter_count(replace(a, layers=1)) for a in [*trained, *frozen])
        )
    graphs = [_graph(job, config, a, batch) for a in trained]
    activations, cache = max(map(sum, graphs)), 0
    if isinstance(config, DistillConfig) and teacher:
        scoring = _whole_clip(job, teacher, batch, config.guidance)
        activations = max(activations, graphs[0][0] + scoring.pass_bytes)
        if config.student_input == "rollout":
            if cluster.size > 1:  # FSDP shards a gradient only once every block has added to it
                weights += counts[0] * width
            work = _work(job, trained[0], config.sampler, batch)
            # Each block with gradient holds on to the window that it saw.
            longest = min(config.rollout_frames or 0, config.frames + config.sampler.window_frames)
            frames = max(config.frames, longest)
            cache = work.cache_bytes * frames // max(work.slots, 1)
    return {
        "weights and optimiser": weights,
        "activations": activations,
        "cache": cache,
    }


def shares_teacher(config: TrainConfig, ranks: int) -> bool:
    """Whether the critic is adapters on the teacher's very tensors."""
    if not isinstance(config, DistillConfig):
        return False
    return bool(config.lora_rank) and config.critic == config.teacher and ranks == 1
