"""Reads the files in and beside a source that gave no captions, since they may declare splits."""

import json
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from icfg.datasets.sources import members, parquet
from icfg.datasets.sources.columns import IMAGES, Columns
from icfg.datasets.sources.delimited import split_table
from icfg.datasets.sources.files import Files, Stored, base_stem, find_file, is_image, list_files, read_text, suffix_of
from icfg.datasets.sources.image_names import may_be_in
from icfg.datasets.sources.items import LISTS, Listing
from icfg.datasets.sources.json_tables import as_record, json_records
from icfg.datasets.sources.keywords import FILLER, KEYWORDS, Terms, find_mark, has_split_word, split_of, split_words
from icfg.datasets.sources.parquet_files import ParquetTable
from icfg.datasets.sources.table_search import MAX_MISSES, POSSIBLE_SUFFIXES
from icfg.runtime.errors import UserError
from icfg.runtime.yaml_files import read_yaml

BINARY = re.compile(r"\.(mat|np[yz]|pkl|pickle|pt|xlsx?|xml|split|t?gz|zip|7z|[rt]ar|h5|tfrecords?|arrow|feather|db)$")
TEXT_SUFFIXES = (*POSSIBLE_SUFFIXES, ".lst", ".list", ".flist", ".dat", ".yaml", ".yml", "")
NOT_A_LIST = re.compile(r"(?<![a-z])(prompt|log|result|config|metric|score|stat|note|requirement)s?(?![a-z])")
METADATA_DIRECTORY = re.compile(
    r"(?i)(train\w*|data_?)?splits?|partitions?|imagesets|anno(tations?)?|labels|lists|meta(data)?|eval|\w+_text"
)
MAX_OUTSIDE_BYTES = 2**26
ALIASES = "/"  # The key in `by_stem` of the names of classes, shards and Parquet rows, which a list may also use.
Cells = list[tuple[str, Any]]  # One row, as (title, cell) pairs. Without a header, titles are empty.


def read_split_files(listing: Listing, files: Files, root: Path, columns: Columns, terms: Terms) -> None:
    """Add to `listing` the held-out images, lists and tables among the unread `files` and around `root`."""
    files, held_out = dict(files), Files()
    is_subdirectory = all(re.fullmatch(FILLER, word) for word in split_words(root.name))  # Such as images/.
    with suppress(OSError):
        higher = [path for path in root.parent.parent.glob("*.txt") if is_subdirectory and split_of(path.name)]
        for path in sorted({*root.parent.glob("[!.]*"), *higher} - {root}):
            name = os.path.relpath(path, root)
            if path.is_file() and (split_of(name) or path.stat().st_size < MAX_OUTSIDE_BYTES):
                files[name] = find_file(path)
            elif path.is_dir() and split_of(root.name) == "train" and split_of(name) in ("val", "test"):
                held_out |= {f"{name}/{inner}": file for inner, file in list_files(path).items()}
            elif path.is_dir() and METADATA_DIRECTORY.fullmatch(path.name):
                files |= {f"{name}/{inner}": file for inner, file in list_files(path).items()}
    by_stem: dict[str, list[str]] = defaultdict(list)
    for image in listing.images:
        by_stem[base_stem(image.name)] += [image.name] if image.file or image.name not in files else []
    patterns = {re.sub(r"\d+", "*", stem) for stem, names in by_stem.items() if names}
    directories = {posixpath.dirname(image.name) for image in listing.images}
    # img2dataset's NAME.parquet only describes the shard NAME.tar or NAME/.
    shards = {re.split(r"\.tar|\.zip", directory)[0] for directory in directories}
    aliases = {part for directory in directories for part in directory.split("/") if not find_mark(part)}
    aliases.update(*(values for title, values in listing.labels.items() if _is_image_title(title.split(".")[0])))
    by_stem[ALIASES] = [alias for alias in aliases if alias and not alias.isdigit()]
    stated, table_count = {selector.partition(":")[0] for _, selector in terms}, 0
    prepared = tuple({f"{name.rpartition('/')[0]}/" for name in files if name.endswith(".index.npy")})  # An --out.
    for name in sorted(name for name in files.keys() - listing.used if not name.startswith(prepared)):
        base_name, suffix, mark = posixpath.basename(name).lower(), suffix_of(name), find_mark(name)
        is_per_image = re.sub(r"\d+", "*", base_name.partition(".")[0]) in patterns and ".split" not in base_name
        if name not in stated and (
            is_per_image or (suffix in (".tar", ".zip", ".parquet") and name[: -len(suffix)] in shards)
        ):
            continue
        has_keyword = (split_of(name) and suffix not in (".yaml", ".yml")) or has_split_word(posixpath.basename(name))
        is_named = bool(has_keyword and not NOT_A_LIST.search(base_name)) or name in stated
        is_outside = name.startswith("../")
        is_held_out = mark and mark.split in ("val", "test") and (not is_outside or suffix == root.suffix)
        if is_held_out and suffix in (".tar", ".zip"):
            held_out |= members.unpacked(files, [name])
        elif is_held_out and parquet.find({name: files[name]}, columns):
            listing.add_unlisted({row.name: row.file for row in parquet.read(files, [name], columns, False).images})
        elif suffix in TEXT_SUFFIXES:
            if is_named or (table_count := table_count + 1) < MAX_MISSES:
                _add_table(listing, files, name, by_stem, root, is_named, terms)
        elif BINARY.search(name) and (is_subdirectory or not is_outside) and not NOT_A_LIST.search(base_name):
            is_named |= "setid" in base_name or bool(mark and not mark.subject and name.count("/") <= 2)
            listing.unparsed.extend([name] * is_named)
    listing.add_unlisted({name: file for name, file in held_out.items() if is_image(name)})
    # A list beside caption files was taken for the caption file of a missing image.
    listing.images[:] = [image for image in listing.images if image.name not in listing.used]


def _add_table(
    listing: Listing, files: Files, name: str, by_stem: dict[str, list[str]], root: Path, is_named: bool, terms: Terms
) -> None:
    """Label the images that the rows of `name` refer to. `name` is relative to `root`."""
    prefix = root.name if name.startswith("../") else ""

    def match_images(entry: str) -> list[str]:
        """Return the images whose paths end as `entry` does. Letter case and suffixes only break ties."""
        entry = unicodedata.normalize("NFC", posixpath.normpath(entry.replace("\\", "/")))
        key = f"/{entry.rpartition('.')[0] if is_image(entry) else entry}".lower().replace("//", "/")
        paths = {x: posixpath.join("/", prefix, x.rpartition(".")[0]) for x in by_stem.get(key.rpartition("/")[2], [])}
        found = [x for x, path in paths.items() if path.lower().endswith(key) or key.endswith(path.lower())]
        if not found and len(paths) == 1 and is_image(entry) and not key.rpartition("/")[2].isdigit():
            found = [] if os.path.lexists(root.parent / entry) else [*paths]  # The directories were renamed.
        if prefix or found[1:]:
            found = [x for x in found if may_be_in(split_of(name), posixpath.dirname(paths[x]))]
        return [x for x in found if x == entry] or [x for x in found if x.endswith(entry)] or found

    try:
        rows = _read_rows(files[name], name, lambda line: bool(match_images(line)))
        index = posixpath.join(posixpath.dirname(name), "images.txt")  # CUB's has lines of the form `ID FILE`.
        ids = dict(re.findall(r"(?m)^(\d+)[ \t]+(\S.*)$", read_text(files[index], index))) if index in files else {}
    except (UserError, OSError, ValueError):
        rows, ids = [[("", "the unreadable content")]], {}
        if suffix_of(name) in (".csv", ".tsv", ".txt") and (file := files[name]):  # It may be UTF-16 or Latin-1.
            is_named |= bool(re.search(rb"(?i)split|\b(fold|train|test)\b", file(4096).replace(b"\0", b"")))
    entries = [str(max(row, key=lambda x: (is_image(str(x[1])), _is_image_title(x[0])))[1]) for row in rows]
    matches = [match_images(ids.get(entry, entry)) for entry in entries]
    is_named |= len(rows) > 1 and any(has_split_word(title) for title, _ in rows[0])
    is_unrelated = not any(matches) and {*entries}.isdisjoint(by_stem[ALIASES]) and (prefix or not (is_named and rows))
    mark, match_count = find_mark(name), sum(map(bool, matches))
    if is_unrelated or (not (is_named or mark) and 0 < 2 * match_count < min(len(rows), len(listing.images))):
        return  # A log names only a few images.
    is_list = mark and mark.split in KEYWORDS and (is_named or not mark.subject) and "partition" not in name
    is_list = is_list or any(selector == name for _, selector in terms)
    has_values = not is_list and (not mark or has_split_word(name))  # Other cells of trainval.txt are classes.
    for row, entry, images in zip(rows, entries, matches, strict=True):
        if len(images) != 1 and not find_mark(prefix):
            images.append(f"{entry!r} in {name}")
        for image in images:
            listing.labels.add(image, [(x or name, cell) for x, cell in row if cell != entry and (x or has_values)])
    if is_list:
        listing.labels.setdefault(LISTS, {})[name] = [image for images in matches for image in images]
    elif is_named or (split_of(name) in ("val", "test") and any(matches)):
        listing.unparsed.append(name)
    listing.used.add(name)


def _read_rows(file: Stored | None, name: str, is_name: Callable[[str], bool]) -> list[Cells]:
    if suffix_of(name) == ".parquet":
        table = ParquetTable(file, name)
        return [[*table.decode_labels(row).items()] for row in table.records(table.get_label_titles()) if row]
    text = re.sub(r"(?m)^#(?!\S*\.\w+$).*", "", read_text(file, name))
    text = json.dumps(read_yaml(text), default=str) if suffix_of(name) in (".yaml", ".yml") else text
    if text.lstrip().startswith(("{", "[")):
        keys = re.finditer(r'"(\w+)"\s*:\s*(?=[\[{])', text)  # {"test": [...]}, at any depth.
        groups = [(key[1], json.JSONDecoder().raw_decode(text, key.end())[0]) for key in keys if split_of(key[1])]
        rows = [[*record.items(), ("", key)] for key, group in groups for record in _flatten_json(group, is_name)]
        if any(is_name(str(cell)) for row in rows for _, cell in row[:-1]):
            return rows
        with suppress(ValueError):  # JSON Lines is not one document.
            if split_of(name) in KEYWORDS:
                return [[*record.items()] for record in _flatten_json(json.loads(text), is_name)]
        return rows + [[*record.items()] for _, record in json_records(text, name, [IMAGES]) if record]
    lines = [[line.strip()] for line in text.split("\n") if line.strip()]
    if not lines or is_name(lines[0][0]):
        return [[("", line)] for (line,) in lines]
    with suppress(UserError):
        header, body = split_table(text, name, [IMAGES])
        lines = [header, *(cells for _, cells in body)]
    lines = [cells if cells[1:] or is_name(cells[0]) else re.split(r"[\s,;]+", cells[0]) for cells in lines]
    if split_of(name) in KEYWORDS and any(sum(not x.isdigit() and is_name(x) for x in row) > 1 for row in lines[:2]):
        return [[("", cell)] for cells in lines for cell in cells if is_image(cell) or is_name(cell)]
    has_names = any(is_name(cells[0]) or any(map(is_image, cells)) for cells in lines)
    if not has_names and all(sum(map(str.isalpha, " ".join(cells).split())) > 2 for cells in lines):
        return []  # It is prose.
    titles = lines.pop(0) if any(map(_is_image_title, lines[0])) and not any(map(is_image, lines[0])) else []
    return [list(zip([*titles, *[""] * len(cells)], cells, strict=False)) for cells in lines]


def _flatten_json(value: Any, is_name: Callable[[str], bool]) -> list[dict[str, Any]]:
    """Return the records of a list. An object lists images in one column, as its keys, or in lists by class."""
    if isinstance(value, dict):
        lists = {
            key: [*x.values()] if isinstance(x, dict) else x for key, x in value.items() if type(x) in (list, dict)
        }
        keys = [key for key in lists if _is_image_title(key.removesuffix("s"))][:1] or [*lists]
        value = [*value] if any(map(is_name, value)) or not keys else [entry for key in keys for entry in lists[key]]
    return [as_record(entry[0] if entry and isinstance(entry, list) else entry) for entry in value if entry != {}]


def _is_image_title(title: str) -> bool:
    return IMAGES.accepts(title) or title.lower().endswith(("id", "name", "key"))
