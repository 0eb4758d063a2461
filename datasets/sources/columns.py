"""Finds the column of a table that holds the images or the captions. It asks when in doubt."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from icfg.runtime.errors import UserError

IMAGE_FLAG, CAPTION_FLAG = "--data.image_column", "--data.caption_column"
JSON_KEY = "JSON key"  # The title of the keys of a JSON object that maps names to captions.
MAX_LISTED = 30


class AmbiguousError(UserError):
    """Raised when several columns may be the one that is meant."""


@dataclass(frozen=True, eq=False)
class Column:
    """Describes a column that is looked for. Letter case, spaces and punctuation in a title do not matter."""

    content: str  # What it holds, in the plural.
    flag: str  # The flag with which the user can name it.
    usual: tuple[str, ...]  # Its titles. The user's choice replaces them.
    rarer: tuple[str, ...] = ()  # These titles count only if no column has a usual one.
    rivals: str | None = None  # A title that matches this pattern makes a rarer title doubtful.
    is_chosen: bool = False

    def named(self, title: str | None) -> "Column":
        """Return the column that the user chose, or this one if there is no choice."""
        return self if title is None else Column(self.content, self.flag, (title,), is_chosen=True)

    def accepts(self, title: str) -> bool:
        return bool(_candidates(self, (title,)))

    def find(self, titles: tuple[str, ...], where: str) -> int | None:
        """Return the index of this column among `titles`, or None if they lack it."""
        found = _candidates(self, titles)
        if len(found) > 1:
            raise AmbiguousError(
                f"{where} has both {' and '.join(titles[index] for index in found)}, so which column holds the "
                f"{self.content}? Its columns are {list_titles(titles)}; choose one with {self.flag}"
            )
        return found[0] if found else None

    def missing(self, titles: Iterable[str], where: str) -> UserError:
        """Return the error for a table that lacks this column."""
        return UserError(
            f"{where} has no column named {' or '.join(self.usual)}, so which column holds the {self.content}? "
            f"Its columns are {list_titles(titles)}; name one with {self.flag}"
        )


IMAGES = Column(
    "images",
    IMAGE_FLAG,
    ("file_name",),
    (
        *("image", "image_name", "image_path", "image_file", "image_file_name", "image_bytes"),
        *("img", "img_name", "img_path", "file", "file_path", "path", "jpg", "jpeg", "png", "webp"),
    ),
)
CAPTIONS = Column(
    "captions",
    CAPTION_FLAG,
    ("text", "caption", "captions", "prompt"),
    ("prompts", "texts", "txt", "sentence", "sentences", "description", "alt_text", "comment", "title"),
    rivals=r"(?!negative).*(caption|prompt|text|desc)(?!s?(id|number|length)).*",
)


class Columns(NamedTuple):
    """The two columns of a source. Where captions are files, a choice names a suffix, a field or a folder."""

    image: Column = IMAGES
    caption: Column = CAPTIONS

    @classmethod
    def named(cls, image: str | None = None, caption: str | None = None) -> "Columns":
        return cls(IMAGES.named(image), CAPTIONS.named(caption))


USUAL_COLUMNS = Columns()


@lru_cache(maxsize=1024)  # Every record repeats the same titles.
def _candidates(column: Column, titles: tuple[str, ...]) -> list[int]:
    plain = [_normalize(title) for title in titles]

    def titled(accepted: tuple[str, ...]) -> list[int]:
        return [index for index, title in enumerate(plain) if title and title in map(_normalize, accepted)]

    if column.is_chosen and column.usual[0] in titles:
        return [index for index, title in enumerate(titles) if title == column.usual[0]]
    if usual := titled(column.usual):
        return usual
    rarer = titled(column.rarer)
    if rarer and column.rivals:
        return sorted({*rarer, *(index for index, title in enumerate(plain) if re.fullmatch(column.rivals, title))})
    # The keys of a JSON object name the images only if no column does.
    return rarer or (titled((JSON_KEY,)) if column is IMAGES else [])


def _normalize(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()


def list_titles(titles: Iterable[str]) -> str:
    """List titles for a message. They may be a table's first row of data, so each is shortened."""
    shown = [repr(title if len(title) <= 40 else f"{title[:40]}…") for title in titles if title]
    return (", ".join(shown[:MAX_LISTED]) + (", …" if len(shown) > MAX_LISTED else "")) or "none"
