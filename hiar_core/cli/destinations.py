"""The files that `hiar generate` writes: their names, and the checks that they can be written."""

import itertools
import re
import tempfile
from pathlib import Path

from ..base.outputs import check_output, check_video_name
from ..job.request import ListEntry, VideoRequest, words_of

SLUG_BYTES = 60
NAME_BYTES = 249  # of the 255 that file systems allow, less the index and the suffix
VBENCH_SAMPLES = 5


def slug(prompt: str) -> str:
    """A file name from a prompt's letters and digits, in any script. It is safe on every system."""
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))
    return words.encode()[:SLUG_BYTES].decode(errors="ignore").strip("-") or "video"


def single_entry(request: VideoRequest, output: Path | None, overwrite: bool) -> ListEntry:
    """The video of one prompt, at `output` or under a new name in that folder."""
    prompt = words_of(request.prompt) or ""
    if output is None or output.is_dir() or not output.suffix:
        folder, name = _writable(output or Path()), slug(prompt or str(request.events[0].text))
        paths = (folder / f"{name}-{count:03}.mp4" for count in itertools.count(1))
        return ListEntry(prompt, request.seed, next(path for path in paths if not path.exists()))
    check_video_name(output)
    _writable(output.parent)
    check_output(output, overwrite, request.input_files)
    return ListEntry(prompt, request.seed, output)


def list_entries(
    request: VideoRequest, prompts: list[str], output: Path | None, vbench: bool
) -> list[ListEntry]:
    """The videos of a prompt list, in the folder `output`."""
    if output and output.suffix.lower() == ".mp4":
        raise ValueError(f"with --prompts the output is a folder, not a video; got {output}")
    names = _vbench_names(prompts) if vbench else _numbered_names(prompts)
    folder = _writable(output or Path("output"))
    for _, name in names:  # whether one that exists may be replaced depends on its record
        check_output(folder / name, True, request.input_files)
    return [
        ListEntry(text, request.seed + i, folder / name) for i, (text, name) in enumerate(names)
    ]


def _numbered_names(prompts: list[str]) -> list[tuple[str, str]]:
    return [(prompt, f"{i:04}-{slug(prompt)}.mp4") for i, prompt in enumerate(prompts, 1)]


def _vbench_names(prompts: list[str]) -> list[tuple[str, str]]:
    """VBench finds a video by its whole prompt, so a prompt that is no file name cannot be used."""
    for prompt in prompts:
        if re.search(r'[/\\<>:"|?*\x00-\x1f]', prompt) or len(prompt.encode()) > NAME_BYTES:
            raise ValueError(f"--vbench names files by their prompt, which this cannot: {prompt!r}")
    samples = itertools.product(dict.fromkeys(prompts), range(VBENCH_SAMPLES))
    return [(prompt, f"{prompt}-{index}.mp4") for prompt, index in samples]


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise OSError(f"cannot write in the folder {folder}: {reason}") from error
    return folder
