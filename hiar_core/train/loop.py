"""The one training loop. A command gives it learners and their losses."""

import logging
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ..checkpoints import Card, save_lora, save_model
from ..checkpoints.card import Role
from ..checkpoints.quantisation import dequantised
from .cluster import Cluster, whole
from .config import TrainConfig
from .data import Rows
from .draws import Draws
from .job import Job
from .learner import Learner
from .monitor import Journal, Samples
from .networks import adapter_pairs, build, fresh_weights
from .resume import MODEL, Checkpoints

log = logging.getLogger(__name__)

GRAPHS = 64  # a layer compiles once for each shape, with and without gradient


@dataclass(frozen=True)
class Objective:
    learner: Learner
    losses: Callable[[Draws], Iterator[tuple[str, Tensor, float]]]
    """A micro-batch's (name, loss, weight), in turn: each graph is freed before the next."""
    every: int = 1
    """It learns at one step in this many."""


class Training(Job):
    """Making one checks the config, the output folder and the model's file, and loads nothing."""

    config: TrainConfig

    def __init__(self, config: TrainConfig, cluster: Cluster, role: Role) -> None:
        super().__init__(config, cluster)
        if config.batch % cluster.size:
            raise ValueError(f"batch {config.batch} must be a multiple of the {cluster.size} ranks")
        if (config.model is None) == (config.architecture is None):
            raise ValueError("give either `model`, to start from, or `architecture`, not both")
        if config.lora_rank and config.model is None:
            raise ValueError("lora_rank needs a `model` to adapt")
        self.micro_batch = min(config.micro_batch, config.batch // cluster.size)
        self._checkpoints = Checkpoints(config, cluster)
        self._start = self.checkpoint(config.model) if config.model else None
        card = Card("", vae=config.vae, text_encoder=config.text_encoder)
        if self._start:
            self.architecture, card = self._start.architecture, self._start.card
        elif config.architecture:
            self.architecture = config.architecture
        self._card = replace(
            card,
            name="custom",
            settings=config.settings,
            size=config.size,
            role=role,
            negative_prompt=self.negative_prompt,
        )

    def student(self) -> Learner:
        config = self.config
        if self._start:
            log.info("Starting from %s", self._start.describe())
        tensors = (
            dequantised(self._start.tensors)
            if self._start
            else fresh_weights(self.architecture, config.seed)
        )
        model = build(self.architecture, tensors, config, self.cluster, self.dtype, trained=True)
        return Learner("student", model, config.optimizer, config.ema, config.ema_start)

    def train(self, objectives: Sequence[Objective], data: Rows) -> None:
        """The first objective is the student's. `data` gives the default sample prompts."""
        config, checkpoints = self.config, self._checkpoints
        learners = [objective.learner for objective in objectives]
        samples = Samples(self, config, data) if config.monitor.every else None
        self.release()
        if checkpoints.step:
            log.info("Resuming %s from step %d", config.out, checkpoints.step)
            checkpoints.load(learners)
        with ExitStack() as stack:
            stops = stack.enter_context(_stop_requests())
            if config.compile:
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=GRAPHS))
            leads, first, shown = self.cluster.leads, checkpoints.step, {}
            journal = stack.enter_context(closing(Journal(config.out, first))) if leads else None
            bar = stack.enter_context(tqdm(initial=first, total=config.steps, disable=not leads))
            for step in range(first + 1, config.steps + 1):
                values = {}
                for objective in objectives:
                    if (step - 1) % objective.every == 0:
                        values |= self._learn(objective, step - 1)
                stop = bool(self.cluster.mean(torch.tensor(float(len(stops)), device=self.device)))
                if _due(step, config.snapshot_every):
                    self._export(learners[0], config.out / "snapshots" / f"{step:06}.safetensors")
                if journal:
                    journal.write(step, values)
                if stop or step == config.steps or _due(step, config.save_every):
                    checkpoints.save(step, learners)
                if stop:
                    raise InterruptedError(f"stopped and saved at step {step}: run again to resume")
                if samples and _due(step, config.monitor.every):
                    measured = samples.take(learners[0].model, step)
                    if journal:
                        journal.write(step, measured)
                shown |= {name[5:]: x for name, x in values.items() if name.startswith("loss/")}
                bar.set_postfix(shown, refresh=False)
                bar.update()
        self._export(learners[0], config.out / MODEL)
        log.info("Wrote %s", config.out / MODEL)

    def _learn(self, objective: Objective, step: int) -> dict[str, float]:
        """One update, from this rank's share of the batch."""
        config, learner = self.config, objective.learner
        share = config.batch // self.cluster.size
        mine = range(self.cluster.rank * share, (self.cluster.rank + 1) * share)
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.device))
        for start in range(0, share, self.micro_batch):
            samples, update = mine[start : start + self.micro_batch], step // objective.every
            draws = Draws(config.seed, learner.name, update, config.batch, samples, self.device)
            for name, loss, weight in objective.losses(draws):
                part = loss * (len(samples) / share)
                learner.backward(part * weight)
                totals[f"loss/{name}"] += part.detach()
        means = self.cluster.mean(torch.stack(list(totals.values())))
        if not means.isfinite().all():
            raise learner.diverged(step)
        norm = learner.update(step, config.steps)
        return dict(zip(totals, means.tolist(), strict=True)) | {f"gradient/{learner.name}": norm}

    def _export(self, learner: Learner, path: Path) -> None:
        """The average if there is one, gathered a tensor at a time and kept by the first rank."""
        config, weights = self.config, {}
        for key, weight in (learner.average or learner.masters).items():
            gathered = whole(weight.detach())
            if self.cluster.leads:
                weights[key] = gathered.to("cpu", getattr(torch, config.export_dtype))
        if self.cluster.leads and config.lora_rank and config.model:
            base = (
                str(Path(config.model).resolve()) if Path(config.model).exists() else config.model
            )
            alpha, card = config.lora_alpha or config.lora_rank, replace(self._card, base=base)
            save_lora(path, adapter_pairs(weights), alpha, card, overwrite=True)
        elif self.cluster.leads:
            save_model(path, weights, self.architecture, self._card, overwrite=True)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """SIGTERM and Ctrl+C let the step finish and be saved. A second Ctrl+C does not wait."""
    requests: list[int] = []

    def request(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in requests:
            raise KeyboardInterrupt
        requests.append(number)

    before = {number: signal.signal(number, request) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
