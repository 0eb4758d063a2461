"""Where sources plug in, and the kinds of source that are recognised by their files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from icfg.runtime.errors import UserError
from icfg.runtime.registry import Registry

if TYPE_CHECKING:
    from icfg.datasets.config import DataConfig
    from icfg.datasets.sources.items import Source


class CaptionedImage(NamedTuple):
    """One image of a source."""

    name: str  # Unique in the source, and the same on every machine.
    captions: Sequence[str]
    image: Path | bytes  # An image file, or the bytes of one.
    split: str | None = None  # "train", "val" or "test". If no image has one, a seeded 5% are held out.


class SourceReader(Protocol):
    """Lists captioned images. Write `images`, or else `open` to decide the order and the splits yourself.

    `path` is what `--source` gave. It is None if `--source` named this reader, or if training prepares the data.
    """

    def images(self, path: Path | None) -> Iterable[CaptionedImage]:
        raise UserError(f"{type(self).__name__} must define images or open")

    def open(self, path: Path | None, data: "DataConfig", limit: int | None) -> "Source":
        """Check the images and divide them into splits, as for every other source. Keep `limit` of each split."""
        from icfg.datasets.sources.splits import source_of

        return source_of(self.images(path), path or Path(str(data.source)), limit, data.parse_split())


SOURCES: Registry[SourceReader] = Registry(SourceReader, built_in=["icfg.toy.entries"])


@dataclass(frozen=True)
class FileLayout(SourceReader):
    """A layout of files that is recognised without being named. Naming it passes over the files of other layouts."""

    def open(self, path: Path | None, data: "DataConfig", limit: int | None) -> "Source":
        from icfg.datasets.sources.detection import open_source

        if path is None:
            raise UserError(f"{data.source} is a kind of source; give its folder to tools/prepare.py as --source PATH")
        return open_source(
            path, data.coco_splits, limit, data.source, data.columns(), data.parquet_subset, data.parse_split()
        )


class Parquet(FileLayout):
    """A class of its own, because a plugin may replace it."""


for _kind in ("coco", "caption_files", "metadata", "img2dataset"):
    SOURCES.register(_kind)(FileLayout)
SOURCES.register("parquet", replaceable=True)(Parquet)
