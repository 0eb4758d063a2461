"""Reads Parquet files a few rows at a time, so that memory does not grow with a file. pyarrow is imported on use."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from icfg.datasets.sources.columns import Column
from icfg.datasets.sources.files import MAX_TABLE_BYTES, Span, Stored, check_size
from icfg.runtime.errors import UserError

BATCH_ROWS = 32
BUFFER_BYTES = 2**20  # Without a buffer, pyarrow loads a whole row group's column, which may be the whole file.


class ParquetTable:
    """An open Parquet file. Error messages call it `name`."""

    def __init__(self, file: Stored | None, name: str) -> None:
        import pyarrow.parquet

        if file is None:
            raise UserError(f"{name} is not a readable file")
        self._name = name
        if isinstance(file, Span) and not file.is_in_tar:
            source: Any = open(file.path, "rb")  # noqa: PTH123, SIM115 (pyarrow takes only UTF-8 paths)
        else:
            check_size(file, MAX_TABLE_BYTES, name)
            source = io.BytesIO(file())
        if file(23) == b"version https://git-lfs":
            raise UserError(f"{name} is only a Git LFS pointer; run `git lfs pull` to get its content")
        with self._reading():
            self._file = pyarrow.parquet.ParquetFile(source, buffer_size=BUFFER_BYTES, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self.group_sizes = [self._file.metadata.row_group(i).num_rows for i in range(self._file.num_row_groups)]
        self.titles: tuple[str, ...] = tuple(self.schema.names)
        info = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = info.get("features", {})
        self._class_names = {key: dict(enumerate(kind["names"])) for key, kind in features.items() if "names" in kind}

    def titles_of(self, column: Column) -> list[str]:
        """Return the title of `column` in a list, which is empty if the file lacks it."""
        index = column.find(self.titles, self._name)
        return [] if index is None else [self.titles[index]]

    def get_binary_titles(self) -> tuple[str, ...]:
        pattern = r"(large_)?binary|struct<([^<]*, )?bytes:"
        return tuple(field.name for field in self.schema if re.match(pattern, str(field.type)))

    def get_label_titles(self) -> list[str]:
        """Return the titles of the columns that hold neither files nor arrays."""
        return [each.name for each in self.schema if not re.search("binary|list<.*(float|double|int)", str(each.type))]

    def decode_labels(self, record: dict[str, Any], excluded: Sequence[str] = ()) -> dict[str, Any]:
        """Replace the integers of Hugging Face's `ClassLabel` columns with their names."""
        titles = (record.keys() & self._class_names.keys()).difference(excluded)
        return record | {title: self._class_names[title].get(record[title], record[title]) for title in titles}

    def batches(self, titles: Sequence[str], group: int) -> Iterator[Any]:
        """Yield these columns of one row group, as pyarrow's record batches."""
        with self._reading():
            yield from self._file.iter_batches(BATCH_ROWS, [group], list(dict.fromkeys(titles)), use_threads=False)

    def records(self, titles: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yield these columns of each row."""
        with self._reading():
            for group in range(self._file.num_row_groups):
                for batch in self.batches(titles, group):
                    yield from batch.to_pylist()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{self._name} is not a whole Parquet file ({error}); download it again") from None
