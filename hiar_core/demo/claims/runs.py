"""The rows of the comparison, as commands of the trainer."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

from ...config import Context
from ...train.__main__ import PROGRAM
from ...train.__main__ import main as trainer
from ...train.resume import MODEL
from ..world import PROMPTS

log = logging.getLogger(__name__)

SAMPLES_A_RUN = 6
"""How often a watched run's motion is measured."""


@dataclass(frozen=True)
class Row:
    label: str
    run: str
    """A key of `RUNS`."""
    context: Context = "matched"
    """What it is sampled under."""


_NO_KL, _CLEAN = "--forward-kl.weight 0", "--sampler.context clean"
RUNS = {  # what each changes in `distill demo-muon`
    "hiar": "",
    "input": "--sampler.context input",
    "self-forcing": f"{_CLEAN} {_NO_KL}",
    "no-kl": _NO_KL,
    "causal-kl": "--forward-kl.attention causal",
    "causvid": f"{_CLEAN} {_NO_KL} --student-input videos",
}
_HIAR = Row("HiAR (matched context)", "hiar")
_UNREGULARISED = Row("HiAR, no forward-KL", "no-kl")
ROWS = (
    _HIAR,
    Row("Input-level context", "input", "input"),
    Row("Self-Forcing (clean context)", "self-forcing", "clean"),
    _UNREGULARISED,
    Row("HiAR, causal forward-KL", "causal-kl"),
    Row("Self-Forcing, sampled as HiAR", "self-forcing"),
    Row("CausVid", "causvid", "clean"),
)
WATCHED = (_UNREGULARISED, _HIAR)
"""The rows whose motion is followed through training."""


@dataclass(frozen=True)
class Runs:
    """Every student starts from one causal model, and learns from the shipped teacher."""

    out: Path
    steps: int

    def prepare(self) -> None:
        """Make what the runs share. Finished work is not repeated."""
        _train("encode", "demo", self.out / "clips")
        _train("trajectories", "demo", self.out / "trajectories")
        if not self._start.exists():
            _train("finetune", "demo-causal", self._start.parent, "--videos", self.out / "clips")

    def student(self, name: str, seed: int) -> Path:
        """The folder of a finished run. The trainer resumes one that was cut short."""
        folder = self.out / f"{name}-{self.steps}-seed{seed}"
        if (folder / MODEL).exists():
            return folder
        options = [*RUNS[name].split(), "--steps", self.steps, "--seed", seed]
        options += ["--model", self._start]
        options += ["--videos", self.out / "clips"] if "videos" in options else []
        options += ["--forward-kl.trajectories", self.out / "trajectories"]
        if any(row.run == name for row in WATCHED):
            every = max(1, self.steps // SAMPLES_A_RUN)
            options += ["--monitor.every", every, "--monitor.prompts", *PROMPTS]
        _train("distill", "demo-muon", folder, *options)
        return folder

    @property
    def _start(self) -> Path:
        return self.out / "causal" / MODEL


def _train(command: str, config: str, out: Path, *options: object) -> None:
    arguments = [command, config, "--out", str(out), *map(str, options)]
    log.info("%s %s", PROGRAM, shlex.join(arguments))
    if status := trainer(arguments):
        raise SystemExit(status)  # the trainer has said why
