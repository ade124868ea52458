"""Checkpoints: OUT/checkpoints/STEP, each of which appears whole or not at all."""

import os
import pickle
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from ..base.stored import differences, dump_versioned, read_versioned, stored_defaults
from ..runtime.world import World
from .config import TrainConfig
from .learner import Learner

VERSION = 1
MODEL = "model.safetensors"
SNAPSHOTS = "snapshots"
FREE = {
    *("out", "steps", "device", "precision", "check_memory", "micro_batch"),
    *("activation_checkpointing", "compile", "sharding", "save_every", "keep", "snapshot_every"),
    *("export_dtype", "name", "licence", "monitor"),
}
"""The keys that may change when a run resumes."""


class Checkpoints:
    """The checkpoints of one run, which stands at `step`. Another run's folder is refused."""

    def __init__(self, config: TrainConfig, world: World) -> None:
        self._folder, self._keep, self._world = config.out / "checkpoints", config.keep, world
        self._identity = {
            "command": config.command,
            **{key: value for key, value in vars(config).items() if key not in FREE},
        }
        self._data: str | None = None
        self.step = max(self._steps(), default=0)
        if self.step:
            found = read_versioned(self._path(self.step) / "run.json", VERSION)
            if changes := differences(stored_defaults(config) | found, self._identity):
                raise ValueError(
                    f"{config.out} holds another run ({'; '.join(changes[:4])}): choose another "
                    "--out, or repeat that run's settings to resume it"
                )
            self._data = found.get("data")
            if self.step > config.steps:
                raise ValueError(f"{config.out} is already at step {self.step}: raise --steps")
        elif models := [*config.out.glob(MODEL), *config.out.glob(f"{SNAPSHOTS}/*")]:
            raise ValueError(f"{models[0]} exists, with no checkpoint: choose another --out")

    def check_data(self, data: str) -> None:
        """Refuse data that has changed under its path. `data` is a fingerprint of its contents."""
        if self._data not in (None, data):
            raise ValueError(
                f"the data has changed since {self._path(self.step)} was saved: put it back to "
                "resume, or choose another --out"
            )
        self._data = data

    def _steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def _path(self, step: int) -> Path:
        return self._folder / f"{step:06}"

    def load(self, learners: Sequence[Learner]) -> None:
        for learner in learners:
            learner.allocate_state()
        path = self._path(self.step)
        try:
            self._transfer(dcp.load, learners, storage_reader=_Reader(path))
        except CheckpointException as error:
            raise ValueError(
                f"can't load {path} ({_cause(error)}): delete it to resume from the one before"
            ) from None
        for learner in learners:
            learner.publish()

    def save(self, step: int, learners: Sequence[Learner]) -> None:
        if step == self.step:
            return
        partial = self._folder / "partial"
        if self._world.leads:
            shutil.rmtree(partial, ignore_errors=True)
        self._world.wait()
        try:
            self._transfer(dcp.save, learners, checkpoint_id=partial)
        except CheckpointException as error:
            raise OSError(f"can't write {partial} ({_cause(error)}): is the disk full?") from None
        if self._world.leads:
            with (partial / "run.json").open("w") as file:
                file.write(dump_versioned(VERSION, {"data": self._data, **self._identity}, 1))
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self._path(step))
            for old in self._steps()[: -self._keep]:
                shutil.rmtree(self._path(old).rename(partial))
        self._world.wait()
        self.step = step

    def _transfer(self, how: Any, learners: Sequence[Learner], **where: Any) -> None:
        state = {key: tensor for learner in learners for key, tensor in learner.state().items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            how(state, no_dist=self._world.size == 1, **where)


def _cause(error: CheckpointException) -> str:
    return repr(next(iter(error.failures.values()))[0])


class _Reader(dcp.FileSystemReader):
    """Reads a checkpoint's index safely. It is a pickle, and torch would run any code in it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _Records(file).load()


class _Records(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in {
            ("torch", "Size"),
            ("torch.serialization", "_get_layout"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        }:
            return super().find_class(module, name)
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path  # the folder that it was saved in, perhaps on another system
        if module == "torch" and isinstance(found := vars(torch).get(name), torch.dtype):
            return found
        found = vars(dcp.metadata).get(name)
        if module == dcp.metadata.__name__ == getattr(found, "__module__", None):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
