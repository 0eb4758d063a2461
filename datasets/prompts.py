"""Reads a file of prompts: a table, or a text with one prompt on each line."""

import re
from dataclasses import replace
from pathlib import Path

from icfg.datasets.sources import tables
from icfg.datasets.sources.columns import CAPTIONS, Column
from icfg.datasets.sources.files import MAX_TABLE_BYTES, InMemory, Stored, find_file, read_text, suffix_of
from icfg.runtime.errors import UserError, is_first_process, require, warn_for_all
from icfg.runtime.texts import tidy

PROMPTS = replace(CAPTIONS, content="prompts", flag="--prompt_column")
UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".yaml", ".yml", ".arrow", ".zip", ".gz")


def read_prompts(path: Path, column: str | None = None) -> list[str]:
    """Return the prompts that are not blank, in the file's order. `column` names a table's column."""
    suffix = suffix_of(path.name)
    require(suffix not in UNREAD_SUFFIXES, f"{path}: {suffix} files are not read; save the prompts as CSV or as text")
    with path.open("rb") as stream:  # It may be a pipe.
        file = find_file(path) or InMemory(stream.read(MAX_TABLE_BYTES + 1))
    if column is not None or suffix in tables.SUFFIXES or looks_like_a_table(text := read_text(file, path)):
        prompts = _read_table(file, path, PROMPTS.named(column))
    else:
        prompts = [tidy(line, f"{path}, line {number}") for number, line in enumerate(text.split("\n"), 1)]
    require(any(prompts), f"{path} holds no prompt")
    return [prompt for prompt in prompts if prompt]


def looks_like_a_table(text: str) -> bool:
    """Tell whether a text is JSON, has a tab in every line, or begins with a header. "text, logo" is no header."""
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    titles = {title.strip(' "').lower() for title in re.split(r"[\t,;|]", lines[0])} if lines else set()
    has_title = titles & {"prompt", "prompts", "caption", "captions"} or titles >= {"id", "text"}
    is_header = has_title and all(len(title.split()) <= 2 for title in titles)
    return bool(is_header or (lines and all("\t" in line for line in lines)) or tables.JSON_START.match(text))


def _read_table(file: Stored, path: Path, column: Column) -> list[str]:
    prompts: list[str] = []
    titles: dict[str, None] = {}
    blank_rows = []
    try:
        for row in tables.read_rows(file, str(path), column):
            found = [prompt for text in row.texts(column) if (prompt := tidy(text, row.where))]
            prompts += found
            if found:
                titles[str(row.title(column))] = None
            else:
                blank_rows.append(row.where)
    except tables.NoHeaderError as error:
        raise UserError(f"{error}. If each line is one prompt, name the file *.txt, and put no tab in it") from None
    if prompts and is_first_process():
        print(f"{len(prompts):,} prompts from the column {' or '.join(titles)} of {path}")
    if prompts and blank_rows:
        warn_for_all(f"rows without a prompt are left out: {len(blank_rows):,}, such as {blank_rows[0]}")
    return prompts
