"""Reads Parquet files that hold their images, as Hugging Face's data sets and img2dataset store them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from icfg.datasets.sources.borders import original_size
from icfg.datasets.sources.columns import Column, Columns
from icfg.datasets.sources.files import Files, Span, base_stem, is_image, parse_json, suffix_of
from icfg.datasets.sources.items import NO_URL, Labels, Listed, Listing, Skip, examine
from icfg.datasets.sources.json_tables import as_record
from icfg.datasets.sources.keywords import split_of
from icfg.datasets.sources.parquet_cells import Cell, CellReader, RowGroup, image_bytes
from icfg.datasets.sources.parquet_files import ParquetTable
from icfg.datasets.sources.tables import Row
from icfg.runtime.errors import UserError


def find(files: Files, columns: Columns) -> list[str]:
    """List the Parquet files that hold images. A file that names loose images is a table, even if it holds masks."""
    has_loose_images = any(map(is_image, files))

    def holds_images(name: str) -> bool:
        table = ParquetTable(files[name], name)
        binary = table.get_binary_titles()
        if not (binary and has_loose_images):
            return bool(binary)
        names_files = any(map(columns.image.accepts, table.titles)) and not any(map(columns.image.accepts, binary))
        return not names_files and base_stem(name) != "metadata"

    return [name for name in files if suffix_of(name) == ".parquet" and holds_images(name)]


def read(files: Files, names: list[str], columns: Columns, needs_captions: bool = True) -> Listing:
    """List the rows of the files `names`. Each image is read once here, for its size and its checksum."""
    images: list[Listed] = []
    read_columns: dict[str, None] = {}
    reader, labels = CellReader(), Labels()
    has_captions = any(ParquetTable(files[name], name).titles_of(columns.caption) for name in names)
    for name in names:
        file = files[name]
        if not isinstance(file, Span) or file.is_in_tar:
            raise UserError(f"{name} lies in an archive, where its images cannot be read; unpack the archive")
        table = ParquetTable(file, name)
        image = _choose_image_title(table, name, columns.image)
        if caption := table.titles_of(columns.caption):
            read_columns[f"{image} and {caption[0]}"] = None
        elif needs_captions and (not has_captions or split_of(name) in ("train", "val")):  # Test images need none.
            raise columns.caption.missing(table.titles, name)
        images += _list_rows(table, name, file, image, columns, reader, labels)
    return Listing(images, f"Parquet files with images, columns {', '.join(read_columns)}", set(names), labels)


def incomplete_series(names: Iterable[str]) -> Iterator[str]:
    """Describe each series of files such as train-00000-of-00005.parquet that lacks some, as a cut download does."""
    matches = filter(None, (re.fullmatch(r"(.*)-\d+-of-(\d+)\b.*\.parquet", name) for name in names))
    for (series, total), count in Counter((match[1], int(match[2])) for match in matches).items():
        if count < total:
            yield f"{series} has only {count:,} of its {total:,} Parquet files"


def _choose_image_title(table: ParquetTable, name: str, column: Column) -> str:
    """If only one column holds files, its title does not matter."""
    binary = table.get_binary_titles()
    index = 0 if len(binary) == 1 and not column.is_chosen else column.find(binary, name)
    if index is None:
        raise UserError(f"which column of {name} holds the images? Files are in {', '.join(binary)}; use {column.flag}")
    return binary[index]


def _list_rows(
    table: ParquetTable, name: str, file: Span, image: str, columns: Columns, reader: CellReader, labels: Labels
) -> Iterator[Listed]:
    groups = ((RowGroup(file, image, number, reader), size) for number, size in enumerate(table.group_sizes))
    places = ((group, row) for group, size in groups for row in range(size))
    caption = table.titles_of(columns.caption)
    records = table.records([image, *caption, *table.get_label_titles(), *{"json"}.intersection(table.titles)])
    for number, (record, place) in enumerate(zip(records, places, strict=True), 1):
        item_name, row = f"{name}/{number:09d}", Row.of(f"{name}, row {number}", record)
        data, fields = image_bytes(record[image]), _parse_json_field(record, row.where)
        if not data and str(record.get("status")).startswith("failed"):  # img2dataset keeps a failed download's row.
            continue
        labels.add(item_name, [*table.decode_labels(record).items(), *fields.items()], *caption)
        if data:
            cell = Cell(len(data), hashlib.sha256(data).digest(), *place)
            entry = examine(item_name, row.texts(columns.caption), cell, original_size(fields or record))
            yield Listed(entry, cell, NO_URL)
        else:
            yield Listed(Skip(item_name, f"its cell in the column {image} holds no bytes"))


def _parse_json_field(record: dict[str, Any], where: str) -> dict[str, Any]:
    """Return the record that a WebDataset's .json member became. It is empty if the row has none."""
    field = record.get("json", {})
    return as_record(parse_json(field, where) if isinstance(field, str) else field)
