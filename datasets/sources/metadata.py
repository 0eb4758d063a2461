"""Reads images that are listed in a table beside them, as in Hugging Face's imagefolder."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from icfg.datasets.sources.borders import original_size
from icfg.datasets.sources.columns import Columns
from icfg.datasets.sources.companions import find_companions
from icfg.datasets.sources.files import Files, Span, base_stem, is_image, stored_name
from icfg.datasets.sources.image_names import ImagesBelow, written_name
from icfg.datasets.sources.items import LISTS, MISSING, Entry, Labels, Listed, Listing, Skip, examine
from icfg.datasets.sources.keywords import find_mark, has_split_word, split_of
from icfg.datasets.sources.tables import read_rows
from icfg.runtime.errors import require


class Mention(NamedTuple):
    """What one row says of an image."""

    name: str
    captions: list[str]
    cells: list[tuple[str, object]]  # The other cells, with their titles.
    original_size: tuple[int, int] | None


class _Reader:
    """Reads the tables of one source."""

    def __init__(self, files: Files, tables: list[str], columns: Columns) -> None:
        self._files, self._columns = files, columns
        self._share_a_folder = len(set(map(posixpath.dirname, tables))) == 1
        self._images_below: Callable[[str], ImagesBelow] = cache(lambda folder: ImagesBelow(files, folder))
        self.titles: dict[str, None] = {}  # The pairs of columns that were read.
        self.companions: set[str] = set()  # The images in other columns, such as ControlNet's conditions.

    def mentions(self, table: str) -> Iterator[Mention]:
        """Yield each row, with the image's name in the source."""
        folder, rows = posixpath.dirname(table), list(self._rows(table))
        prefix = f"{folder}/" if folder else ""
        if any(prefix + row.name in self._files for row in rows):
            return (row._replace(name=prefix + row.name) for row in rows) if prefix else iter(rows)
        search = self._images_below(folder)
        if not search.by_ending and self._share_a_folder:  # Such as annotations/ beside images/.
            search = self._images_below("")
        split = split_of(table)
        return (row._replace(name=search.find(row.name, split) or prefix + row.name) for row in rows)

    def _rows(self, table: str) -> Iterator[Mention]:
        file, (image, caption) = self._files[table], self._columns
        on_disk = stored_name(posixpath.dirname(file.path)) if isinstance(file, Span) and not file.is_in_tar else None
        titles = None
        for row in read_rows(file, table, caption, image):
            name = written_name(row, image, on_disk)
            if row.titles != titles:
                titles, caption_title = row.titles, row.title(caption)
                read_titles = (row.title(image), caption_title)
                self.titles |= {f"{row.title(image)} and {caption_title}": None} if caption_title else {}
                require(
                    not (caption_title == "sentences" and "cocoid" in titles),
                    f"{table} holds Karpathy's splits of COCO, which are not read; use COCO's own annotations/, or "
                    "write a metadata.jsonl with the file_name, text and split of each image",
                )
            if len(titles) > 2:
                others = (cell for cell in row.cells if isinstance(cell, str) and cell != name and is_image(cell))
                self.companions.update(posixpath.join(posixpath.dirname(table), cell) for cell in others)
            cells = [cell for cell in zip(titles, row.cells, strict=True) if cell[0] not in read_titles]
            yield Mention(name, row.texts(caption), cells, original_size(dict(cells)))


def read(files: Files, tables: list[str], columns: Columns, with_unlisted: bool = True) -> Listing:
    """List the images of `tables`. With `with_unlisted`, any other image that is not a companion is a skipped one."""
    _require_no_rivals(tables)
    reader = _Reader(files, tables, columns)
    captions: dict[str, list[str]] = defaultdict(list)
    sizes: dict[str, tuple[int, int] | None] = {}
    labels = Labels()
    for table in tables:
        listed = []
        for row in reader.mentions(table):
            captions[row.name] += row.captions
            sizes[row.name] = row.original_size or sizes.get(row.name)
            labels.add(row.name, row.cells)
            listed.append(row.name)
        mark = find_mark(posixpath.basename(table))
        if tables[1:] or (mark and not mark.subject and not any(map(has_split_word, labels))):
            labels.setdefault(LISTS, {})[table] = listed

    unlisted = {name for name in files if is_image(name) and name not in captions}
    entries: dict[str, Entry] = {
        name: examine(name, texts, files.get(name), sizes.get(name)) for name, texts in captions.items()
    }
    if with_unlisted:
        unlisted -= reader.companions | find_companions(unlisted, [name for name in captions if name in files])
        entries |= {name: Skip(name, "no row of the table lists the image") for name in unlisted}
    entries |= _explain_wrong_paths([name for name in captions if name not in files], unlisted, with_unlisted)
    images = [Listed(entries[name], files.get(name)) for name in sorted(entries)]
    others = f" and {len(tables) - 1:,} more" if tables[1:] else ""
    return Listing(images, f"the table {tables[0]}{others}, columns {', '.join(reader.titles)}", set(tables), labels)


def _require_no_rivals(tables: list[str]) -> None:
    """Tables in one folder must be named for splits, and differ in more than their format."""
    seen: dict[tuple[str, str], str] = {}
    for table in tables:
        stem = base_stem(table)
        first = seen.setdefault((posixpath.dirname(table), stem if find_mark(stem) else ""), table)
        require(first == table, f"both {first} and {table} list images; remove one, or give one as the source")


def _explain_wrong_paths(missing: list[str], unlisted: set[str], with_unlisted: bool) -> dict[str, Skip]:
    """Where a row names a missing file and an image of a like name has no row, say so for both."""
    by_stem = {base_stem(name): name for name in sorted(unlisted, reverse=True)} if missing else {}
    skips = {}
    for name in missing:
        if near := by_stem.get(base_stem(name)):
            cause = f"the table points to {name}, but there is only {near}; names are relative to the table's folder"
            skips[name] = Skip(name, f"{MISSING}: {cause}")
            if with_unlisted:
                reason = f"the table points to {name}, which is missing, and not to this file"
                skips.setdefault(near, Skip(near, reason))
    return skips
