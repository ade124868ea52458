"""Files to be written: checks that need no torch, and writing one whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

DEFAULT_CRF = 17
MAX_CRF = 51


def expanded(path: str | os.PathLike[str]) -> Path:
    """`path` with ~ as the home folder. `Path.expanduser` would fail on a file named ~a.png."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_video_name(path: Path) -> None:
    if path.suffix.lower() != ".mp4":
        raise ValueError(f"videos are written as MP4: name the output {path.with_suffix('.mp4')}")


def check_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that may not be written. An input is never replaced, even with `overwrite`."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the name of a file")
    if path.exists() and any(map(path.samefile, inputs)):
        raise ValueError(f"{path} is also an input: choose another name for the output")
    if path.exists() and not overwrite:
        raise ValueError(
            f"{path} exists: choose another name, or add --overwrite (in Python, overwrite=True)"
        )


@contextmanager
def written_whole(path: Path, overwrite: bool) -> Iterator[Path]:
    """A temporary path to write, which becomes `path` if the `with` block ends without an error."""
    check_output(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = Path(folder) / "file"
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave it readable by its owner alone
        yield partial
        partial.chmod(mode)
        check_output(path, overwrite)
        partial.replace(path)


def check_crf(crf: int) -> None:
    # At 0, x264 switches to a lossless profile that browsers and phones don't play.
    if not 1 <= crf <= MAX_CRF:
        raise ValueError(f"crf must be 1 (best) to {MAX_CRF} (smallest); got {crf}")
