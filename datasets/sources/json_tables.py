"""Finds the records of a table in the text of a JSON or JSON Lines file."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from icfg.datasets.sources.columns import IMAGES, JSON_KEY, Column, list_titles
from icfg.datasets.sources.files import parse_json
from icfg.runtime.errors import UserError, require

LINES_SUFFIXES = (".jsonl", ".jsonlines", ".ndjson")

Records = Iterator[tuple[str, dict[str, Any]]]  # Each record comes with its location.


def json_records(text: str, name: str, columns: Sequence[Column]) -> Records:
    """Yield each record as an object. The content tells JSON from JSON Lines, since people mix up their suffixes."""
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    is_named_lines = name.lower().endswith(LINES_SUFFIXES)
    if not filled or (_is_json(lines[filled[0]]) and len(filled) > 1) or (is_named_lines and not _is_json(text)):
        located = ((f"{name}, line {number + 1}", parse_json(lines[number], name, number + 1)) for number in filled)
    else:
        values = _records_of(parse_json(text, name), name, columns, is_named_lines)
        located = ((f"{name}, record {number}", value) for number, value in enumerate(values, 1))
    for where, value in located:
        require(isinstance(value, dict | str), f"{where} is not a JSON object or a string")
        yield where, as_record(value)


def as_record(value: Any) -> dict[str, Any]:
    """Return an object as it is. Any other value stands for the text."""
    return value if isinstance(value, dict) else {"text": value}


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _records_of(document: Any, name: str, columns: Sequence[Column], is_named_lines: bool) -> list[Any]:
    """Find the records in a whole document. The first of `columns` holds the text."""
    if isinstance(document, list):
        return document
    if is_named_lines or not isinstance(document, dict):
        return [document]
    text_column = columns[0]
    nested = {key: value for key, value in document.items() if isinstance(value, list | dict)}
    lists = [key for key, value in nested.items() if isinstance(value, list) and value and type(value[0]) is dict]
    if "annotations" in lists:
        return _coco_records(document["annotations"], document["images"] if "images" in lists else [])
    index = text_column.find(tuple(nested), name)
    title = None if index is None else list(nested)[index]
    if title is None and len(lists) == 1:
        return document[lists[0]]
    if title is not None and (records := _records_of_columns(nested, title, text_column.is_chosen)):
        return records if title not in lists else document[title]
    kinds = {type(value) for value in document.values()}
    # The keys of lists or strings may as well be categories, or prompts, unless they name images or are ids.
    has_names = any(column.content == IMAGES.content for column in columns) or all(map(str.isdigit, document))
    is_keyed = kinds == {dict} or (has_names and kinds <= {list, str})
    if is_keyed and not lists and not any(map(text_column.accepts, document)):
        return [{JSON_KEY: key, **as_record(value)} for key, value in document.items()]
    if not nested:
        return [document]
    raise UserError(
        f"{name} is not one table: its keys are {list_titles(document)}; name the key of the "
        f"{text_column.content} with {text_column.flag}, or save the records as one JSON list"
    )


def _coco_records(annotations: list[Any], images: list[Any]) -> list[Any]:
    """Give each annotation the file name that its `image_id` stands for."""
    files = {
        str(image.get("id")): {"file_name": image.get("file_name"), "images": image}
        for image in images
        if isinstance(image, dict)
    }
    return [
        files.get(str(each.get("image_id")), {"file_name": None}) | each if files and isinstance(each, dict) else each
        for each in annotations
    ]


def _records_of_columns(nested: dict[str, Any], text_title: str, is_chosen: bool) -> list[dict[str, Any]]:
    """Turn columns into records. A column is a list, or an object whose keys are row labels, as pandas writes it.

    Lists of other lengths are not columns, and may hold further texts. Then there are no records without a choice.
    """
    columns = {title: dict(enumerate(cells)) if isinstance(cells, list) else cells for title, cells in nested.items()}
    labels = columns[text_title].keys()
    whole = {title: cells for title, cells in columns.items() if cells.keys() == labels}
    if not is_chosen and any(isinstance(nested[title], list) for title in columns.keys() - whole.keys()):
        return []
    return [{title: cells[label] for title, cells in whole.items()} for label in labels]
