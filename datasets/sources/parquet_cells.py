"""Fetches the images that are stored in Parquet files.

Parquet has no access to a single row: a row group is read from its start. So images are quick to fetch only in order.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from icfg.datasets.sources.files import Hashed, Span, find_file
from icfg.datasets.sources.parquet_files import ParquetTable
from icfg.runtime.errors import UserError, require


def image_bytes(cell: Any) -> bytes | None:
    """Return the file in a cell. Hugging Face's `Image` is a struct of `bytes` and `path`, and others store bytes."""
    return cell["bytes"] if isinstance(cell, dict) else cell


@dataclass(frozen=True, slots=True, eq=False)
class RowGroup:
    """The column of images in one row group."""

    file: Span
    title: str
    number: int
    reader: "CellReader"


@dataclass(frozen=True, slots=True, eq=False)
class Cell(Hashed):
    """An image file in a Parquet file."""

    group: RowGroup
    row: int  # It counts from the start of the group.

    def __call__(self, count: int | None = None) -> bytes:
        data = self.group.reader.read(self.group, self.row)
        if data is None or len(data) != self.size:
            raise UserError(f"{self.group.file.path} has changed since it was listed")
        return data[:count]


class CellReader:
    """Moves forward through one row group at a time. Going back means reading the group from its start again."""

    def __init__(self) -> None:
        self._group: RowGroup | None = None
        self._batches: Iterator[Any] = iter(())
        self._cells: Any = ()  # The current batch, which begins at the row `_first`.
        self._first = 0
        self._lock = threading.Lock()

    def read(self, group: RowGroup, row: int) -> bytes | None:
        path = group.file.path
        with self._lock:
            if group is not self._group or row < self._first:
                require(find_file(path) == group.file, f"{path} has changed since it was listed")
                self._batches = ParquetTable(group.file, path).batches([group.title], group.number)
                self._group, self._cells, self._first = group, (), 0
            while row >= self._first + len(self._cells):
                if (batch := next(self._batches, None)) is None:
                    raise UserError(f"{path} cannot be read to its end")
                self._first, self._cells = self._first + len(self._cells), batch.column(0)
            return image_bytes(self._cells[row - self._first].as_py())
