"""The videos that a command asks for: their prompts, seeds and file names."""

import itertools
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..geometry import frames_in, parse_size
from ..outputs import check_crf, check_output
from ..prompt_files import Event, parse_timeline, read_prompts, read_text
from .generate import Options

SLUG_BYTES = 60
NAME_BYTES = 249  # of the 255 that file systems allow, less the index and the suffix
VBENCH_SAMPLES = 5


@dataclass(frozen=True)
class Job:
    prompt: str
    events: list[Event]
    seed: int
    path: Path


def slug(prompt: str) -> str:
    """Letters and digits of any script, so that the name is safe on every system."""
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))
    return words.encode()[:SLUG_BYTES].decode(errors="ignore").strip("-") or "video"


def plan_jobs(options: Options) -> list[Job]:
    """Also checks all that can be checked before a model is fetched."""
    if options.size:
        parse_size(options.size)
    if options.seconds is not None:
        frames_in(options.seconds)
    check_crf(options.crf)
    direction, output = options.direction, options.output and options.output.expanduser()
    inputs = direction.inputs.values()
    for path in inputs:
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
    events = []
    if direction.timeline:
        events = parse_timeline(read_text(direction.timeline), str(direction.timeline))
    if options.prompts:
        if output and output.suffix.lower() == ".mp4":
            raise ValueError(f"with --prompts the output is a folder, not a video; got {output}")
        prompts = read_prompts(options.prompts)
        names = _vbench_names(prompts) if options.vbench else _numbered_names(prompts)
        folder = _writable(output or Path("output"))
        for _, name in names:  # whether one that exists may be replaced depends on its settings
            check_output(folder / name, True, inputs)
        return [
            Job(prompt, events, options.seed + i, folder / name)
            for i, (prompt, name) in enumerate(names)
        ]
    prompt = options.prompt.strip()
    if prompt.lower().endswith(".txt") and os.path.isfile(prompt):  # noqa: PTH113  (never raises)
        raise ValueError(f"{prompt} is a file: for a video from each line, put --prompts before it")
    if not prompt and events[0].seconds:
        raise ValueError(f"give a prompt, or start {direction.timeline} with a line at 0:00")
    if output is None or output.is_dir() or not output.suffix:
        folder, name = _writable(output or Path()), slug(prompt or events[0].text)
        paths = (folder / f"{name}-{count:03}.mp4" for count in itertools.count(1))
        return [Job(prompt, events, options.seed, next(p for p in paths if not p.exists()))]
    if output.suffix.lower() != ".mp4":
        raise ValueError(f"videos are written as MP4: name the output {output.with_suffix('.mp4')}")
    _writable(output.parent)
    check_output(output, options.overwrite, inputs)
    return [Job(prompt, events, options.seed, output)]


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
