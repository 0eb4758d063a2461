"""What every source lists."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from icfg.datasets.sources.files import Files, Hashed, InMemory, Stored, check_size
from icfg.datasets.sources.keywords import KEYWORD, has_split_word
from icfg.runtime.errors import UserError, require
from icfg.runtime.texts import tidy

MAX_IMAGE_BYTES = 256 * 2**20
MISSING = "the image file is missing"
LISTS = "/lists"  # The pseudo-column whose values are the files that list an image.
MAX_VALUES = 100  # Beyond this many distinct values, a column keeps only those with a split keyword.
NO_URL = "no url"  # The `repeat_key` of images that are merged by their bytes alone.


@dataclass(frozen=True, slots=True)
class Item:
    """A usable image with its captions."""

    name: str  # It is relative, unique in the source, and the same for a folder and for its zip file.
    captions: tuple[str, ...]  # There is at least one. They are tidied, and in the source's order.
    size: int  # The size of the image file, in bytes.
    read: Callable[[], bytes]  # Reads the image file. It is thread-safe, and may raise UserError or OSError.
    original_size: tuple[int, int] | None = None  # Its width and height before it was padded to a square, if it was.

    def identity(self, *file: object) -> tuple[object, ...]:
        """Return all that decides the item's record, for a digest. `file` describes the image file."""
        return (*file, self.captions, self.original_size) if self.original_size else (*file, self.captions)


@dataclass(frozen=True, slots=True)
class Skip:
    """An image that cannot be used."""

    name: str
    reason: str

    @property
    def is_missing(self) -> bool:
        return self.reason.startswith(MISSING)


Entry = Item | Skip


@dataclass(frozen=True, slots=True)
class Listed:
    """An entry, with what is needed to give it a split."""

    entry: Entry
    file: Stored | None = None  # The image, even if it is skipped.
    repeat_key: str | None = None  # Images with the same key and the same bytes are one image.

    @property
    def name(self) -> str:
        return self.entry.name


class Labels(dict[str, dict[str, list[str]]]):
    """Image names by column title and value. Any column may declare a split."""

    def add(self, image: str, cells: Iterable[tuple[str, Any]], *excluded_titles: object) -> None:
        for title, cell in cells:
            if title in excluded_titles:
                continue
            if isinstance(cell, str | int | float) and (value := str(cell).strip()):
                values = self.setdefault(title, {})
                if value in values or len(values) < MAX_VALUES or (" " not in value and KEYWORD.search(value.lower())):
                    values.setdefault(value, []).append(image)
            elif isinstance(cell, dict):
                self.add(image, ((f"{title}.{key}", inner) for key, inner in cell.items()))
            elif isinstance(cell, list) and (len(cell) <= 2 or has_split_word(title)):  # Others hold tokens or tags.
                self.add(image, ((title, element) for element in cell))


@dataclass(frozen=True)
class Listing:
    """What the reader of one layout found."""

    images: list[Listed]
    layout: str  # The layout in words, with the files and columns that are read.
    used: set[str]  # The files that were read, apart from the images.
    labels: Labels = field(default_factory=Labels)
    unlisted: set[str] = field(default_factory=set)  # Those of `images` that count only if they are held out.
    unparsed: list[str] = field(default_factory=list)  # Files that are named for splits, and are not lists of images.

    def add_unlisted(self, files: Files) -> None:
        self.images.extend(Listed(Skip(name, "it is not listed"), file) for name, file in files.items())
        self.unlisted.update(files)

    def get_usable_names(self) -> set[str]:
        return {image.name for image in self.images if isinstance(image.entry, Item)}


@dataclass
class Report:
    """What the listing decided, in words for the user. It holds no absolute path."""

    split_origin: str = "the source itself"
    held_out_by_seed: bool = False  # Whether the source has no validation split of its own.
    notes: list[str] = field(default_factory=list)  # What was left out or merged.
    warnings: list[str] = field(default_factory=list)  # What was passed over, and may have been meant.
    layout: str = "listed by data.source"
    passed_over: str = ""  # The kinds of file that were not read.


@dataclass(frozen=True)
class Source:
    """The listing of a source, divided into splits. No image has been decoded."""

    splits: dict[str, list[Item]]  # "train" and "val". Only "train" may be empty.
    skipped: dict[str, str]  # The reason for each image that cannot be used.
    report: Report = field(default_factory=Report)
    limit: int | None = None  # The limit, if it left images out.
    skipped_in_training: frozenset[str] = frozenset()  # The names in `skipped` that belong to the training split.
    # The declared test images, whose `captions` are empty, and the validation images beyond `limit`. COCO lists none.
    test_images: list[Item] = field(default_factory=list)
    published_splits: bool = False  # True for COCO, where copies of validation images stay in the training split.

    def for_validation(self, limit: int | None) -> "Source":
        """Leave out the training split. If the source has no validation split of its own, take all its images."""
        if not self.report.held_out_by_seed:
            skipped = {name: why for name, why in self.skipped.items() if name not in self.skipped_in_training}
            return replace(self, splits={"train": [], "val": self.splits["val"]}, skipped=skipped)
        items = sorted([*self.splits["train"], *self.splits["val"]], key=lambda item: item.name)
        report = replace(self.report, split_origin="none, since --validation_only takes all the images")
        applied_limit = limit if self.limit or len(items[:limit]) < len(items) else None
        return Source({"train": [], "val": items[:limit]}, self.skipped, report, applied_limit)


def read_in_order(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, with those already read that threads would be slow to reach out of order."""
    for item in items:
        if isinstance(item.read, Hashed):
            with suppress(UserError, OSError):  # The next reader meets the fault again, and reports it.
                item = replace(item, read=InMemory(item.read()))
        yield item


def examine(
    name: str, captions: Iterable[str], image: Stored | None, original_size: tuple[int, int] | None = None
) -> Entry:
    """Return the item, or else the reason why the image cannot be used."""
    if image is None:
        return Skip(name, MISSING)
    try:
        check_size(image, MAX_IMAGE_BYTES, "the image file")
        tidied = tuple(filter(None, (tidy(caption, "a caption") for caption in captions)))
        require(tidied, "the image has no caption")
    except UserError as error:
        return Skip(name, str(error))
    return Item(name, tidied, image.size, image, original_size)
