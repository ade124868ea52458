"""Stock VIDEO and IMAGE values as frames, and frames as files in the host's folders."""

import itertools
import uuid
import weakref
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy import model_management
from comfy_api.latest import Input, InputImpl, io
from torch import Tensor

from ..hiar_core.geometry import FPS, MAX_SIDE, SIZE_MULTIPLE
from ..hiar_core.outputs import DEFAULT_CRF, MAX_CRF
from ..hiar_core.video import VideoWriter, own_size, read_frames
from .latents import Cut

Size = tuple[int, int]
WAN_SIZE = (832, 480)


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
    first = round(start * FPS)
    count = round((start + duration) * FPS) - first if duration else None
    with closing(read_frames(video.get_stream_source(), size, first=first)) as frames:
        for frame in itertools.islice(frames, count):
            model_management.throw_exception_if_processing_interrupted()
            yield frame


def size_for(video: Input.Video, width: int, height: int, trained: Size) -> Size:
    """For 0, the size of a video that we made, or else its shape at no more than `trained`."""
    if width and height:
        return width, height
    own = own_size(video.get_stream_source(), trained)
    return width or own[0], height or own[1]


@contextmanager
def writing(
    paths: Sequence[str | Path], size: Size, cut: Cut, **options: Any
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


class TempPath(str):
    """A new path whose file goes when the last VIDEO that holds it does, trimmed ones included."""

    def __new__(cls) -> "TempPath":
        path = Path(folder_paths.get_temp_directory(), "hiar", f"{uuid.uuid4().hex}.mp4")
        made = super().__new__(cls, path)
        weakref.finalize(made, path.unlink, missing_ok=True)
        return made
