"""Splits the text of a CSV or TSV file into its header and its rows, as spreadsheets and scripts save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from icfg.datasets.sources.columns import Column
from icfg.runtime.errors import UserError, require

SEPARATORS = ",;\t|"
UNQUOTED = "\t|"  # Captions seldom hold these, so many scripts join cells with them and quote nothing.
HEADER_LINES = 100  # The header must be within this many lines of the top. Title lines may come before it.
MAX_HEADER_CHARACTERS = 100_000

NumberedRow = tuple[int, list[str]]  # The number of a row's first line, and its cells.


def split_table(text: str, name: str, columns: Sequence[Column]) -> tuple[list[str], Iterator[NumberedRow]]:
    """Return the header and the rows below it.

    The header is the line that has the titles of `columns`. The first of those columns holds the captions or prompts.
    """
    start, separator = _find_header(text.split("\n", HEADER_LINES)[:HEADER_LINES], columns)
    rows = _split_rows(text.split("\n", start)[-1], separator, start, name)
    _, header = next(rows, (0, []))
    require(any(header), f"{name} is empty")
    return header, _aligned(rows, header, separator, columns[0], name)


def _find_header(lines: list[str], columns: Sequence[Column]) -> tuple[int, str]:
    """Return the number of lines above the header, and its separator. Without known titles, take the first line."""
    lines = [line[:MAX_HEADER_CHARACTERS] for line in lines]
    filled = [number for number, line in enumerate(lines) if line.strip(f" {SEPARATORS}") and line[:4] != "sep="]
    if not filled:
        return 0, ","

    def known_titles(number: int) -> int:
        titles = lines[number].split(_separator(lines[number], columns))
        return sum(any(map(column.accepts, titles)) for column in columns)

    def width(number: int) -> int:
        return sum(bool(cell.strip()) for cell in lines[number].split(_separator(lines[number], columns)))

    header = max(filled, key=known_titles)
    below = [number for number in filled if number > header][:1]
    if width(header) == 1 and below and known_titles(below[0]) and width(below[0]) > 1 and ", " not in lines[below[0]]:
        header = below[0]  # The line above is the sheet's title, such as "Prompts".
    # One known word may be a cell in a table without a header. The lines above must then look unlike its rows.
    has_rows_above = any(width(number) >= width(header) for number in filled if number < header)
    if known_titles(header) < 2 and has_rows_above and header - 1 in filled:
        header = filled[0]
    return header, _separator(lines[header], columns)


def _separator(header: str, columns: Sequence[Column]) -> str:
    """Return the separator that gives the header a known title, or else its commonest one. One column gets a tab."""

    def rank(separator: str) -> tuple[bool, int]:
        titles = header.split(separator)
        return any(column.accepts(title) for column in columns for title in titles), len(titles)

    return max((separator for separator in SEPARATORS if separator in header), key=rank, default="\t")


def _split_rows(text: str, separator: str, start: int, name: str) -> Iterator[NumberedRow]:
    if separator not in UNQUOTED:
        return _parse_csv(text, separator, start, name)
    # A quote at the start of an unquoted cell is invalid CSV, or else it swallows whole rows, up to another quote.
    with suppress(UserError):
        rows = list(_parse_csv(text, separator, start, name))
        spans_rows = any("\n" in cell and separator in cell for _, cells in rows for cell in cells)
        width = len(rows[0][1]) if rows else 0
        counts = (line.lstrip().count(separator) for line in text.split("\n") if line.strip())
        if not (spans_rows and all(0 < count < width for count in counts)):
            return iter(rows)
    lines = enumerate(text.split("\n"), start + 1)
    return ((number, [_unquoted(cell.strip()) for cell in line.split(separator)]) for number, line in lines)


def _parse_csv(text: str, separator: str, start: int, name: str) -> Iterator[NumberedRow]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{name}, line {number} is not valid CSV ({error}); close each quote, and write " as "" in it'
        ) from None


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell


def _aligned(
    rows: Iterator[NumberedRow], header: list[str], separator: str, text_column: Column, name: str
) -> Iterator[NumberedRow]:
    """Yield the rows that are not blank, each as long as the header. Refuse a row whose cells may have shifted."""
    count = max(number for number, title in enumerate(header, 1) if title)
    text_is_last = text_column.accepts(header[count - 1])
    for number, cells in rows:
        if not any(cells) or cells == header:
            continue
        # An unquoted separator pushes the rest of a caption one cell to the right. The row then has too many cells, or
        # a value beyond the last title. Extra empty cells are safe only if the caption is the last column.
        lacks_only_tabs = separator == "\t" and 1 < len(cells) < len(header)  # Editors strip them from a line's end.
        aligned = len(cells) == len(header) or (text_is_last and len(cells) >= count) or lacks_only_tabs
        require(
            aligned and not any(cells[count:]),
            f"{name}, line {number} does not match the header's {count} columns; fill each column, and put double "
            "quotes around a text that holds the separator",
        )
        yield number, cells + [""] * (len(header) - len(cells))
