"""Stock VIDEO and IMAGE values as frames, and frames as files in the host's folders."""

import itertools
import shutil
import uuid
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from comfy_api.latest import Input, InputImpl, io
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ..hiar_core.geometry import FPS, MAX_SIDE, SIZE_MULTIPLE, size_within
from ..hiar_core.video import VideoWriter, read_frames, read_settings
from ..hiar_core.video.writer import DEFAULT_CRF, MAX_CRF
from .latents import Cut

Size = tuple[int, int]
WAN_SIZE = (832, 480)
KEPT_PROMPTS = 8


def size_inputs(zero: str = "") -> list[io.Input]:
    """With `zero`, which says what 0 stands for, that is the default."""
    default, meaning = (None, f" 0 is {zero}.") if zero else (WAN_SIZE, "")
    return [
        io.Int.Input(
            name,
            default=side,
            min=SIZE_MULTIPLE if default else 0,
            max=MAX_SIDE,
            step=SIZE_MULTIPLE,
            tooltip=f"In pixels, a multiple of {SIZE_MULTIPLE}.{meaning}",
        )
        for name, side in zip(("width", "height"), default or (0, 0), strict=True)
    ]


def crf_input() -> io.Input:
    return io.Int.Input(
        "crf",
        default=DEFAULT_CRF,
        min=1,
        max=MAX_CRF,
        optional=True,
        advanced=True,
        tooltip=f"H.264 quality, from 1 (best) to {MAX_CRF} (smallest).",
    )


def as_bytes(image: Tensor) -> Tensor:
    return (image.cpu() * 255).round().clamp(0, 255).to(torch.uint8)


def frames_of(video: Input.Video, size: Size | None = None) -> Generator[Tensor, None, None]:
    """uint8 [H, W, 3] at 16 a second, one at a time, inside any trim that the VIDEO has."""
    from_file = isinstance(video, InputImpl.VideoFromFile)  # others apply their trim themselves
    start, duration = video.get_active_trim_window() if from_file else (0, 0)
    stop = round((start + duration) * FPS) if duration else None
    with closing(read_frames(video.get_stream_source(), size)) as frames:
        for frame in itertools.islice(frames, round(start * FPS), stop):
            model_management.throw_exception_if_processing_interrupted()
            yield frame


def size_for(video: Input.Video, width: int, height: int, trained: Size) -> Size:
    """For 0, the size of a video that we made, or else its shape at no more than `trained`."""
    if width and height:
        return width, height
    with closing(read_frames(video.get_stream_source())) as frames:
        rows, columns, _ = next(frames).shape
    ours = read_settings(video.get_stream_source())
    own = (columns, rows) if ours else size_within((columns, rows), trained)
    return width or own[0], height or own[1]


@contextmanager
def writing(
    paths: Sequence[Path], size: Size, cut: Cut, **options: Any
) -> Generator[list[VideoWriter], None, None]:
    """A writer for each batch item, which has already taken the video that leads."""
    with ExitStack() as stack:
        writers = []
        for item, path in enumerate(paths):
            seed = {"seed": cut.settings["seed"] + item} if cut.settings else {}
            writer = VideoWriter(path, *size, settings=cut.settings | seed or None, **options)
            writers.append(stack.enter_context(writer))
        for frame in frames_of(cut.lead, size) if cut.lead else ():
            write(writers, [frame[None]] * len(writers))
        yield writers


def write(writers: Sequence[VideoWriter], pieces: Iterable[Tensor]) -> None:
    model_management.throw_exception_if_processing_interrupted()
    for writer, frames in zip(writers, pieces, strict=True):
        writer.write(frames)


class _TempVideos:
    """The host caches outputs until memory runs short, and a path takes none. So every few
    prompts the files are deleted, and a new fingerprint disowns the outputs that point to them."""

    def __init__(self) -> None:
        self._generation = 0
        self._prompts: set[str] = set()

    @property
    def _folder(self) -> Path:
        return Path(folder_paths.get_temp_directory()) / "hiar"

    def new_path(self) -> Path:
        self._prompts.add(get_executing_context().prompt_id)
        return self._folder / f"{uuid.uuid4().hex}.mp4"

    def fingerprint(self) -> int:
        """The host asks for this before it runs any node of a prompt."""
        if len(self._prompts) >= KEPT_PROMPTS:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._prompts.clear()
            self._generation += 1
        return self._generation


temp_videos = _TempVideos()
