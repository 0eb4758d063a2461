"""The blocks that a report is made of. Their text is plain, and each output format escapes it in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from icfg.experiments.report.digits import Number

Cell = str | int | Number | None


@dataclass(frozen=True)
class Heading:
    """The title of a section. A section of images alone is `html_only`."""

    text: str
    html_only: bool = False


@dataclass(frozen=True)
class Table:
    """A table with a caption. Each row has one cell for each column, and None is an empty cell.

    `name` is the stem of the table's own LaTeX file. If the table is too long for a paper, `excerpt` holds the indices
    of the rows that this file gets. A rule is drawn above the row `rule_above`. The page shows a `folded` table only
    after a click on its caption.
    """

    name: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    folded: bool = False
    excerpt: Sequence[int] | None = None
    rule_above: int | None = None

    @cached_property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds any number. Such a column is aligned to the right."""
        return [any(isinstance(row[n], int | Number) for row in self.rows) for n in range(len(self.columns))]

    @cached_property
    def widest_spreads(self) -> list[str]:
        """For each column, the longest text of a deviation. It is empty if the column has none."""
        return [
            max((cell.spread for row in self.rows if isinstance(cell := row[n], Number)), key=len, default="")
            for n in range(len(self.columns))
        ]


@dataclass(frozen=True)
class EmbeddedImage:
    """An image whose bytes are stored inside the HTML page, so that the page needs no other file."""

    caption: str
    media_type: str
    data: bytes


@dataclass(frozen=True)
class Plot(EmbeddedImage):
    """An embedded plot that is also written as a PDF file, whose stem is `name`."""

    name: str
    pdf: bytes


@dataclass(frozen=True)
class Gallery:
    """Images side by side. Only the HTML page shows a gallery, and a `folded` one only after a click on its caption."""

    caption: str
    images: Sequence[EmbeddedImage]
    note: str = ""
    folded: bool = False


# A plain string is a paragraph.
Block = str | Heading | Table | Gallery


def printable(text: str) -> str:
    """Put text on one line. Control characters, and undecodable bytes of a file name, become escape sequences."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
