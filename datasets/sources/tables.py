"""The one reader of tables, for captions and for prompts: CSV, TSV, JSON, JSON Lines and Parquet."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from icfg.datasets.sources import parquet_files
from icfg.datasets.sources.columns import CAPTIONS, Column
from icfg.datasets.sources.delimited import split_table
from icfg.datasets.sources.files import Stored, read_text
from icfg.datasets.sources.json_tables import LINES_SUFFIXES, json_records
from icfg.runtime.errors import UserError, require
from icfg.runtime.texts import decode

JSON_SUFFIXES = (".json", *LINES_SUFFIXES)
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, ".parquet")
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*+"\s*(,|\]\s*$)')
STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
LIST_OF_STRINGS = re.compile(rf"\[\s*+(?:{STRING}\s*+,?+\s*+)*+\]", re.DOTALL)  # NumPy prints no commas.
LIKE_A_LIST = re.compile(r"""\[\s*(?=.*?['"],\s*['"])['"].*['"]\s*\]""", re.DOTALL)
FLICKR_TOKEN = re.compile(r"^([^\t\n]+?\.\w+)#\d+\t", re.MULTILINE)  # As in "1000268201.jpg#0<TAB>A child".


class NoHeaderError(UserError):
    """Raised when the first row of a CSV or TSV file lacks the title that is looked for."""


class Row(NamedTuple):
    """One record of a table. The records of a JSON file may differ in their titles."""

    where: str  # The table, and the line or the record's number.
    titles: tuple[str, ...]
    cells: Sequence[Any]

    @classmethod
    def of(cls, where: str, record: dict[str, Any]) -> "Row":
        return cls(where, tuple(record), list(record.values()))

    def title(self, column: Column) -> str | None:
        index = column.find(self.titles, self.where)
        return None if index is None else self.titles[index]

    def get(self, column: Column) -> Any:
        """Return the cell of `column`, or None if this record has none."""
        index = column.find(self.titles, self.where)
        return None if index is None else self.cells[index]

    def texts(self, column: Column) -> list[str]:
        """Return the captions or prompts in the cell of `column`. A list holds several, and null holds none."""
        cell = self.get(column)
        if isinstance(cell, str):
            listed = parse_list(cell, self.where)
            return [cell] if listed is None else listed
        texts = list(self._leaves(cell))
        if not all(isinstance(text, str) for text in texts):
            raise UserError(
                f"{self.where}: the column {self.title(column)} holds {repr(cell)[:60]}, which is not a string or a "
                f"list of strings; name the column of the {column.content} with {column.flag}"
            )
        return texts

    def _leaves(self, cell: Any) -> Iterator[Any]:
        """Yield what a cell holds. Lists are opened, and so are records such as COCO's `{"raw": …, "tokens": …}`."""
        if isinstance(cell, list):
            for element in cell:
                yield from self._leaves(element)
        elif isinstance(cell, dict) and "raw" in cell:
            yield from self._leaves(cell["raw"])
        elif isinstance(cell, dict) and (inner := Row.of(self.where, cell)).title(CAPTIONS):
            yield from self._leaves(inner.get(CAPTIONS))
        elif isinstance(cell, bytes):
            yield decode(cell, f"the text in {self.where}")
        elif cell is not None:
            yield cell


def read_rows(file: Stored | None, name: str, text_column: Column, *others: Column) -> Iterator[Row]:
    """Yield the rows of a table, and refuse it if it lacks `text_column`. Only the given columns need be loaded."""
    columns = (text_column, *others)
    if name.lower().endswith(".parquet"):
        rows = _parquet_rows(file, name, columns)
    else:
        rows = _text_rows(read_text(file, name), name, columns)
    titles: dict[str, None] = {}
    has_text = False
    for row in rows:
        if not has_text:
            has_text = row.title(text_column) is not None
            titles.update(dict.fromkeys(row.titles))
        yield row
    require(titles, f"{name} holds no rows")
    if not has_text:
        raise text_column.missing(titles, name)


def _parquet_rows(file: Stored | None, name: str, columns: Sequence[Column]) -> Iterator[Row]:
    table = parquet_files.ParquetTable(file, name)
    if not table.titles_of(columns[0]):
        raise columns[0].missing(table.titles, name)
    titles = [title for column in columns for title in table.titles_of(column)]
    labels = table.get_label_titles() if columns[1:] else []
    for number, record in enumerate(table.records(titles + labels), 1):
        cells = table.decode_labels(record, titles)
        yield Row(f"{name}, row {number}", table.titles, [cells.get(title) for title in table.titles])


def _text_rows(text: str, name: str, columns: Sequence[Column]) -> Iterator[Row]:
    if name.lower().endswith(JSON_SUFFIXES) or JSON_START.match(text):
        return (Row.of(where, record) for where, record in json_records(text, name, columns))
    above = 0
    if FLICKR_TOKEN.match(text):
        text, above = "file_name\ttext\n" + FLICKR_TOKEN.sub(r"\1\t", text), 1
    header, rows = split_table(text, name, columns)
    titles = tuple(header)
    if columns[0].find(titles, name) is None:
        raise NoHeaderError(f"{columns[0].missing(titles, name)}. If that is a row of data, add a header row")
    return (Row(f"{name}, line {number - above}", titles, cells) for number, cells in rows)


def parse_list(text: str, where: str) -> list[str] | None:
    """Return the strings of a list that JSON, Python or NumPy wrote as text, or None if `text` is not a list."""
    text = text.strip()
    if not text.startswith("["):
        return None
    if LIST_OF_STRINGS.fullmatch(text):
        with suppress(ValueError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):  # Python warns of \d.
            return [ast.literal_eval(string) for string in re.findall(STRING, text, re.DOTALL)]
    require(not LIKE_A_LIST.fullmatch(text), f"{where} holds a list whose quotes do not pair up; write it as JSON")
    return None
