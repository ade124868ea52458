"""The user's videos and their captions: a NAME.txt beside each, or one table for all."""

import csv
import io
from pathlib import Path

from ..base.prompt_files import read_text
from ..video.reader import VIDEO_SUFFIXES

TABLE = "metadata.csv"
FILE_COLUMNS = ("file", "file_name", "video", "path")
CAPTION_COLUMNS = ("caption", "prompt", "text")
PROBLEMS_SHOWN = 20


def captioned_videos(source: Path, ignored: Path) -> dict[Path, str]:
    """The captions of a table, a folder with one in it, or a folder's videos outside `ignored`."""
    table = source / TABLE if source.is_dir() else source
    if table.suffix.lower() in (".csv", ".tsv") and table.is_file():
        return _read_table(table)
    videos = sorted(
        path
        for path in source.rglob("*")
        if path.suffix.lower() in VIDEO_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
        and path.parent.resolve() != ignored.resolve()
    )
    if not videos:
        raise ValueError(
            f"videos: {source} is no CSV table, and no folder with {', '.join(VIDEO_SUFFIXES)}"
        )
    beside = {video: video.with_suffix(".txt") for video in videos}
    captions = {v: _one_line(read_text(p)) if p.is_file() else "" for v, p in beside.items()}
    refuse(
        [
            f"{video} has no caption: write one in {beside[video].name}, beside it"
            for video in videos
            if not captions[video]
        ]
    )
    return captions


def refuse(problems: list[str]) -> None:
    """All at once, so that a folder is not mended one run at a time."""
    if len(problems) > PROBLEMS_SHOWN:
        problems = [*problems[:PROBLEMS_SHOWN], f"and {len(problems) - PROBLEMS_SHOWN} more"]
    if problems:
        raise ValueError("\n".join(problems))


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _read_table(table: Path) -> dict[Path, str]:
    text = read_text(table)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(
            f'{table}, line {reader.line_num}: {error}; put a cell in " " whole, and double any '
            "quotation marks inside it"
        ) from None
    header = [cell.strip().lower() for cell in rows[0][1]] if len(rows) > 1 else []
    columns = [_column(table, header, names) for names in (FILE_COLUMNS, CAPTION_COLUMNS)]
    captions: dict[Path, str] = {}
    problems = []
    for line, row in rows[1:]:
        name, caption = (row[at].strip() if at < len(row) else "" for at in columns)
        video, where = table.parent / name.replace("\\", "/"), f"{table}, line {line}"
        if "".join(row[len(header) :]).strip():
            problems.append(f'{where} has too many cells: put a caption with {delimiter!r} in " "')
        elif not video.is_file():
            problems.append(f"{where}: there is no video {name!r}, counting from this folder")
        elif not caption or video in captions:
            problems.append(f"{where}: give {name} exactly one caption")
        captions[video] = _one_line(caption)
    refuse(problems)
    return captions


def _column(table: Path, header: list[str], names: tuple[str, ...]) -> int:
    found = [at for at, name in enumerate(header) if name in names]
    if len(found) != 1:
        raise ValueError(
            f"{table} needs a first line that names one column {' or '.join(names)}, "
            "and then a line for each video"
        )
    return found[0]
