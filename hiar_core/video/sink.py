"""The file under the muxer, which keeps what is already playable when the disk fills."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


class Sink:
    """A file object that never raises into FFmpeg. It drops writes after a failure; see `check`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self._replacing = overwrite and path.exists()
        self._failure: OSError | None = None
        self._playable = 0  # bytes
        self._edits: list[tuple[int, bytes]] | None = None
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("r+b" if self._replacing else "xb", buffering=0)
        except OSError as error:
            reason = "it already exists" if path.is_file() and not overwrite else error.strerror
            raise type(error)(f"can't write {path}: {reason}; choose another path") from error

    @property
    def closed(self) -> bool:
        return self._file.closed

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def write(self, data: bytes) -> int:
        start = self.tell()
        if self._edits is not None and start < self._playable:
            self._edits.append((start, bytes(data)))
        elif self._failure is None:
            try:
                self._store(data)
            except OSError as error:
                self._failure = error
        self.seek(start + len(data))
        return len(data)

    def _store(self, data: bytes) -> None:
        if self._replacing:
            self._file.truncate(0)
            self._replacing = False
        while data:  # a nearly full disk takes part of a write before it refuses
            data = data[self._file.write(data) :]

    def mark_playable(self) -> None:
        """Note that the file so far ends on a whole frame."""
        if self._failure is None:
            self._playable = self.tell()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Put off edits to the playable part until everything else is on disk.

        The muxer hides the fragments' own indexes before it appends the final one, so running
        out of space in between would lose the whole video.
        """
        self._edits = []
        yield
        edits, self._edits = self._edits, None
        for start, data in edits:
            self.seek(start)
            self.write(data)

    def check(self) -> None:
        if self._failure is not None:
            raise OSError(
                self._failure.errno,
                f"can't go on writing {self.path}: {self._failure.strerror}. Any frames written "
                "so far are kept; free some space or choose another disk",
            ) from self._failure

    def close(self) -> None:
        with closing(self._file):
            if self._failure is not None and not self._replacing:
                self._file.truncate(self._playable)
            empty = self._file.seek(0, os.SEEK_END) == 0
        if empty and not self._replacing:
            self.path.unlink(missing_ok=True)
