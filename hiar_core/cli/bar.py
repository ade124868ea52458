"""The progress bar of one video."""

import sys

from tqdm import tqdm

from ..progress import Progress
from ..run import Cell


class Bar:
    def __init__(self, name: str) -> None:
        self._progress, self._frames = Progress(), 0
        interval = 0.2 if sys.stderr.isatty() else 5  # a log needs few lines
        self._bar = tqdm(
            desc=name, bar_format="{desc}: {elapsed}{postfix}", mininterval=interval, miniters=0
        )

    def step(self, cell: Cell) -> None:
        self._progress.update(cell)
        if self._progress.total:
            self._bar.total = self._progress.total
            self._bar.bar_format = "{l_bar}{bar}| {elapsed}{postfix}"
        self._show(1)

    def wrote(self, frames: int) -> None:
        self._frames = frames
        self._show(0)

    def close(self) -> None:
        self._bar.close()

    def _show(self, steps: int) -> None:
        self._bar.set_postfix_str(f"{self._progress}, {self._frames} frames written", refresh=False)
        self._bar.update(steps)
