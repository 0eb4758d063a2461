"""Reads and writes JSON Lines files that several processes append to. A kill or a crash may leave a broken line."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from icfg.runtime.errors import warn
from icfg.runtime.files import lock, replacing, writing_to

Row = dict[str, Any]
TAIL_BYTES = 2**15  # This holds about a hundred rows of metrics.jsonl.


def _parse(line: bytes) -> Row | None:
    """Return the row on a line, or None if the line is broken."""
    try:
        row = json.loads(line.lstrip(b"\0"))  # A crashed machine can leave zero bytes before the next row.
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


class Records:
    """A log with one JSON object per line, such as metrics.jsonl. Writers take a lock, and readers do not need one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = path.with_name(f".{path.name}.lock")

    def read_bytes(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _lines(self) -> list[bytes]:
        return [line for line in self.read_bytes().splitlines() if line.strip()]

    def read(self) -> list[Row]:
        """Return the rows, and skip broken lines. That loses only a point on a curve, or a score that is recomputed."""
        return [row for row in map(_parse, self._lines()) if row is not None]

    def broken_lines(self) -> list[int]:
        """Return the numbers of the lines that `read` skips as broken. The first line is 1."""
        lines = self.path.read_bytes().splitlines()
        return [number for number, line in enumerate(lines, 1) if line.strip() and _parse(line) is None]

    def read_last(self, count: int) -> list[Row]:
        """Return the last rows, in a time that does not depend on the length of the log."""
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - TAIL_BYTES))
            lines = file.read().splitlines()  # The first may be cut, and is then skipped as broken.
        return [row for row in map(_parse, lines) if row is not None][-count:]

    def append(self, *rows: Row) -> None:
        """Append rows and flush them to disk. First repair the file if its last line is incomplete."""
        with lock(self._lock):
            if self._ends_mid_line():
                self._set_aside(lambda row: False)
            _append(self.path, [json.dumps(row, allow_nan=False).encode() for row in rows])

    def rewind(self, step: int) -> None:
        """Set aside the rows of the steps after `step`, because training is about to repeat those steps."""
        with lock(self._lock):
            self._set_aside(lambda row: row.get("step", 0) > step)

    def _set_aside(self, unwanted: Callable[[Row], bool]) -> None:
        """Move unwanted rows and broken lines to NAME.superseded.jsonl."""
        kept: list[bytes] = []
        moved: list[bytes] = []
        superseded = self.path.with_suffix(".superseded.jsonl")
        lines = self._lines()
        for number, line in enumerate(lines, 1):
            row = _parse(line)
            if row is None and number < len(lines):
                warn(f"a damaged line of {self.path} goes to {superseded.name}")
            if row is None or unwanted(row):
                moved.append(line.lstrip(b"\0"))
            else:
                kept.append(line.lstrip(b"\0"))
        if moved:
            _append(superseded, moved)
        if lines:
            with replacing(self.path) as partial:
                partial.write_bytes(b"".join(line + b"\n" for line in kept))

    def _ends_mid_line(self) -> bool:
        size = self.path.stat().st_size if self.path.exists() else 0
        if size == 0:
            return False
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), 1, size - 1) != b"\n"


def _append(path: Path, lines: list[bytes]) -> None:
    with writing_to(path), path.open("ab") as file:
        file.write(b"".join(line + b"\n" for line in lines))
        file.flush()
        os.fsync(file.fileno())
