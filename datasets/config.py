"""The `data` section of the config."""

import re
from dataclasses import dataclass
from typing import ClassVar

from icfg.datasets.features import FEATURES
from icfg.datasets.sources.columns import Columns
from icfg.datasets.sources.keywords import Terms
from icfg.datasets.sources.registry import SOURCES
from icfg.runtime.errors import require
from icfg.runtime.sections import LocalPath, Section, choice

CROP = "centre crop, Lanczos"


@dataclass(frozen=True)
class DataConfig(Section):
    """Where the shards are and how they are made.

    Args:
        path: The folder that tools/prepare.py wrote. With null, training prepares data.source inside the run.
        resolution: Side of the square images. Training takes it from the prepared data.
        coco_splits: COCO's training and validation splits, such as [train2014, val2014], if the source has several.
        text_cache: Also store the text states of the training captions, so that training need not compute them.
        flip: Mirror half of the training examples, except those whose caption names a side. Preparation then also
            stores the latents and the features of the mirrored images.
        source: The kind of source. With null, it is recognised from the files at --source.
        image_column: The source's column of images, if it has an unusual title. Where several image files
            share a caption file, the suffix, WebDataset field or folder of those to take.
        caption_column: The source's column of captions, if it has an unusual title. Where captions are files, the
            suffix, WebDataset field or folder of those to take, or a key in each image's JSON file.
        parquet_subset: The subset to take of a Hugging Face data set that has several, by its config_name.
        split: The source's splits, as in 'val=fold:3,test=test.txt'. A selector is a path pattern, a list file or
            COLUMN:VALUE. With none, declared splits are ignored. With null, they are applied in full or refused.
        features: Per-image features to compute in preparation, and to deliver to the loss terms.
    """

    NAME = "data"
    # A run knows its data by their content.
    HARMLESS: ClassVar = (
        "path",
        "coco_splits",
        "text_cache",
        "source",
        "image_column",
        "caption_column",
        "parquet_subset",
        "split",
    )

    path: LocalPath | None = None
    resolution: int = 256
    coco_splits: tuple[str, str] | None = None
    text_cache: bool = False
    source: str | None = choice(SOURCES, None)
    features: tuple[str, ...] = choice(FEATURES, ())
    flip: bool = False
    image_column: str | None = None
    caption_column: str | None = None
    parquet_subset: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(8 <= self.resolution <= 2048, f"data.resolution must lie between 8 and 2048, not {self.resolution}")
        self.parse_split()

    def parse_split(self) -> Terms | None:
        """Return the (split, selector) pairs of `split`. `none` has no pair, and null gives None."""
        if self.split is None or self.split == "none":
            return None if self.split is None else ()
        prefix, *parts = (part.strip() for part in re.split(r"(?:^|,)\s*(train|val|test)=", self.split))
        require(
            parts and all(parts) and not prefix,
            f"data.split must be none, or terms such as 'val=SELECTOR,test=SELECTOR', not {self.split!r}",
        )
        return tuple(zip(parts[::2], parts[1::2], strict=True))

    def columns(self) -> Columns:
        return Columns.named(self.image_column, self.caption_column)
