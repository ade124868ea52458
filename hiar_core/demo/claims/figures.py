"""The comparison's tables and pictures."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from einops import rearrange
from matplotlib.figure import Figure
from torch import Tensor

from ...base.geometry import WAN21
from .scores import Scores

STRIP_FRAMES = 11
_FORMATS = {"drift": ".3f", "motion": ".3f", "shade change": ".1f"}


def table(rows: Mapping[str, Sequence[Scores]]) -> str:
    """Markdown: each row's mean and, over several seeds, its standard deviation."""
    names = list(next(iter(rows.values()))[0])
    lines = [["", *names], ["---", *["---:"] * len(names)]]
    for label, seeds in rows.items():
        lines.append([label, *(_cell(name, [seed[name] for seed in seeds]) for name in names)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(name: str, values: list[float]) -> str:
    form = _FORMATS.get(name, ".2f")
    return f"{fmean(values):{form}}" + (f" ± {stdev(values):{form}}" if len(values) > 1 else "")


def strip(video: Tensor) -> Tensor:
    """A frame from each second, side by side: uint8 [H, STRIP_FRAMES * W, 3]."""
    return rearrange(video[:: WAN21.fps][:STRIP_FRAMES], "f h w c -> h (f w) c")


def strips(rows: Mapping[str, Tensor]) -> Figure:
    picture = torch.cat(list(rows.values())).numpy()
    side = len(picture) // len(rows)
    figure = Figure((10, 0.72 * len(rows) + 0.6), layout="constrained")
    axes = figure.subplots()
    axes.imshow(picture, extent=(-0.5, picture.shape[1] / side - 0.5, len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xticks(range(STRIP_FRAMES), [f"{second} s" for second in range(STRIP_FRAMES)])
    axes.hlines(np.arange(len(rows) - 1) + 0.5, *axes.get_xlim(), "white")
    axes.vlines(np.arange(STRIP_FRAMES - 1) + 0.5, *axes.get_ylim(), "white", linewidth=0.4)
    return figure


def motion_over_training(runs: Mapping[str, Sequence[Path]]) -> Figure:
    """The paper's Figure 4, from the trainer's logs: a line for each seed's folder."""
    figure = Figure((10, 3.4), layout="constrained")
    *panels, against = figure.subplots(1, len(runs) + 1, sharey=True)
    for panel, marker, (label, folders) in zip(panels, "ox", runs.items(), strict=True):
        logs = [_motion_log(folder) for folder in folders]
        for steps, causal, bidirectional in logs:
            lines = panel.plot(steps, causal, "C0.-", steps, bidirectional, "C1.-")
        panel.legend(lines, ["causal", "bidirectional"], title="attention")
        panel.set(title=label, xlabel="training step")
        _, causal, bidirectional = np.concatenate(logs, 1)
        correlation = np.corrcoef(causal, bidirectional)[0, 1]
        against.plot(bidirectional, causal, f"k{marker}", label=f"{label}: r = {correlation:.2f}")
    panels[0].set(ylabel="motion", ylim=(0, None))
    against.set(title="Causal against bidirectional", xlabel="motion, bidirectional")
    against.legend()
    return figure


def _motion_log(folder: Path) -> np.ndarray:
    """Rows of steps, causal motion and bidirectional motion."""
    records = map(json.loads, (folder / "log.jsonl").read_text(encoding="utf-8").splitlines())
    keys = ("step", "motion/causal", "motion/bidirectional")
    return np.array([[record[key] for key in keys] for record in records if keys[1] in record]).T
