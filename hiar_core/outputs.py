"""What can be checked of a file to be written, before any work and before torch loads."""

from collections.abc import Iterable
from pathlib import Path

DEFAULT_CRF = 17
MAX_CRF = 51


def check_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """An input is never replaced, not even with `overwrite`."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file")
    if path.exists() and any(map(path.samefile, inputs)):
        raise ValueError(f"{path} is also an input: choose another name for the output with -o")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists: choose another name, or add --overwrite")


def check_crf(crf: int) -> None:
    # At 0, x264 switches to a lossless profile that browsers and phones don't play.
    if not 1 <= crf <= MAX_CRF:
        raise ValueError(f"crf must be 1 (best) to {MAX_CRF} (smallest); got {crf}")
