"""The record, inside an MP4, of the settings that made it."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

from ..geometry import size_within
from .images import Size
from .reader import Source, opened, read_frames

TAG = "hiar"
VERSION = 1


def settings_tag(settings: dict[str, Any]) -> dict[str, str]:
    """Container metadata. The JSON is ASCII, so no remuxer's idea of text can alter it."""
    return {TAG: json.dumps({"version": VERSION, "settings": settings})}


def read_settings(path: Source) -> dict[str, Any] | None:
    """The settings that a `VideoWriter` stored, or None for a video that has none."""
    with opened(path) as container:
        text = container.metadata.get(TAG)
    if text is None:
        return None
    try:
        record = json.loads(text)
        if record["version"] <= VERSION:
            return dict(record["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path}: its {TAG!r} tag is damaged ({error!r})") from error
    raise ValueError(
        f"{path} stores its settings in version {record['version']}, and this release reads up to "
        f"version {VERSION}: update ComfyUI-HiAR"
    )


def own_size(source: Source, trained: Size) -> Size:
    """The size of a video that we made, or else its shape at no more pixels than `trained`."""
    with closing(read_frames(source)) as frames:
        height, width, _ = next(frames).shape
    if not isinstance(source, str | Path):
        source.seek(0)
    return (width, height) if read_settings(source) else size_within((width, height), trained)
