"""Finds the tables of captions among the files of a source."""

import posixpath
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import islice

from icfg.datasets.sources.columns import JSON_KEY, AmbiguousError, Columns
from icfg.datasets.sources.files import Files, base_stem, is_image, suffix_of
from icfg.datasets.sources.keywords import split_of
from icfg.datasets.sources.tables import SUFFIXES, Row, read_rows
from icfg.runtime.errors import UserError

POSSIBLE_SUFFIXES = (*SUFFIXES, ".txt", ".token")
PROBED_ROWS = 100
MAX_MISSES = 1000  # If this many files of one suffix are not tables, the others with that suffix are not opened.


def imagefolder_tables(names: Iterable[str]) -> list[str]:
    """List the tables whose name alone says that they list the images."""
    return [name for name in names if posixpath.basename(name).lower() in ("metadata.jsonl", "metadata.csv")]


def possible_tables(names: Iterable[str]) -> list[str]:
    """List the files that may be tables, the likeliest first."""
    found = [name for name in names if suffix_of(name) in POSSIBLE_SUFFIXES]
    return sorted(found, key=lambda name: (base_stem(name) != "metadata", POSSIBLE_SUFFIXES.index(suffix_of(name))))


def caption_tables(files: Files, names: Iterable[str], columns: Columns) -> list[str]:
    """Return those of `names` that have a column of images and one of captions.

    Tables that are named for splits displace the others. Next come those that are named `metadata`.
    """

    @cache
    def image_stems() -> set[str]:
        return {base_stem(name) for name in files if is_image(name)}

    def lists_image(row: Row) -> bool:
        if row.title(columns.image) == JSON_KEY:  # Any JSON object has keys, so these must be the names of images.
            key = posixpath.basename(row.get(columns.image)).lower()
            return key in image_stems() or base_stem(key) in image_stems()
        return row.title(columns.image) is not None

    def has_columns(table: str) -> bool:
        try:
            rows = islice(read_rows(files[table], table, columns.caption, columns.image), PROBED_ROWS)
            return any(lists_image(row) and row.title(columns.caption) for row in rows)
        except AmbiguousError:
            return True  # Reading it will ask which column is meant.
        except UserError:
            return False

    possible, found, misses = possible_tables(names), [], Counter[str]()
    for table in possible:
        if misses[suffix_of(table)] < MAX_MISSES and has_columns(table):
            found.append(table)
        else:
            misses[suffix_of(table)] += 1
    if of_splits := set(filter(split_of, found)):
        # A damaged val.csv beside train.csv must stop the reading. Only a test table may well lack captions.
        kinds = {(posixpath.dirname(table), suffix_of(table)) for table in of_splits if suffix_of(table) != ".txt"}
        siblings = [table for table in possible if (posixpath.dirname(table), suffix_of(table)) in kinds]
        return sorted(of_splits | {table for table in siblings if split_of(table) in ("train", "val")})
    return [table for table in found if base_stem(table) == "metadata"] or found
