"""Prompt lists and timelines as plain text."""

import re
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 256 * 2**20

_EVENT = re.compile(
    r"""\[?
    (?: (?P<clock>(?:\d+[:：]){1,2}[0-5]\d(?:[.,]\d+)?) | (?P<seconds>\d+(?:[.,]\d+)?)\s?s )
    (?: \]\s* | \s*[:：–—]\s+ | \s*：(?!\d) | \s+-\s+ | \s+ )
    (?P<text>(?!(?:[-–—]\s*)?\d+[:：]\d\d)\S.*)  # a second time would make it a span""",
    re.VERBOSE,
)


class TimedText(NamedTuple):
    """One line of a timeline."""

    seconds: float
    text: str


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a text file")
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if stray := re.search("[\0\udc80-\udcff]", text):  # UTF-16 can be valid UTF-8, with NULs
        line = text.count("\n", 0, stray.start()) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8")
    return text


def read_prompts(path: Path) -> list[str]:
    """One prompt a line; blank lines are passed over."""
    prompts = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompt: write one a line")
    return prompts


def parse_timeline(text: str, name: str = "timeline") -> list[TimedText]:
    """Lines such as `0:05 the cat jumps` or `7.5s it lands`, by time. `#` starts a note."""
    events: dict[float, TimedText] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        match = _EVENT.fullmatch(line)
        if not match:
            raise ValueError(
                f"{name}, line {number}: expected a time and a prompt, as in '0:05 the cat jumps' "
                f"or '5s the cat jumps'; got {line[:60]!r}"
            )
        parts = re.split("[:：]", (match["clock"] or match["seconds"]).replace(",", "."))
        seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
        if seconds in events:
            raise ValueError(f"{name}, line {number}: there is already a prompt at {seconds:g} s")
        events[seconds] = TimedText(seconds, match["text"])
    if not events:
        raise ValueError(f"{name} holds no event: write lines such as '0:05 the cat jumps'")
    return sorted(events.values())
