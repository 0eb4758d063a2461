"""A prepared data set: its manifest, and the way to its shards."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from icfg.datasets.shards import Split
from icfg.runtime.errors import DamagedError, require
from icfg.runtime.files import Format, verify

FORMAT = Format(
    "icfg-shards", 4, {3: lambda content: content | {"signature_files": {}, "dropped_copies": {}, "kept_copies": {}}}
)
FILENAME = "manifest.json"
SIGNATURE_FILENAME = "signatures/{split}.npy"


@dataclass(frozen=True)
class Summary:
    """What a split, or one shard of it, holds."""

    images: int
    captions: int
    r_sum: float
    content: str  # A digest of the image files and captions. It does not depend on where or how they were encoded.
    token_counts: dict[str, int]  # The number of captions of each length in tokens.
    files: dict[str, str]  # SHA-256 by file name

    def longer_than(self, tokens: int) -> int:
        return sum(count for length, count in self.token_counts.items() if int(length) > tokens)


@dataclass(frozen=True)
class Manifest:
    """What a prepared folder holds, and how it was made."""

    resolution: int
    crop: str
    latent_shape: list[int]
    encoders: dict[str, str]  # The encoders' names, as they were given.
    fingerprints: dict[str, str]  # The fingerprints of their weights.
    r_mean: float  # r̄, the mean similarity of the training pairs, or of the validation pairs if there are no others.
    plan: str  # A digest of the source's listing and the settings.
    splits: dict[str, Summary]
    skipped: dict[str, str]
    signature_files: dict[str, str]  # SHA-256 by file name. It is empty for data of versions 1 to 3.
    # Training images that are resized or re-encoded copies, each with the name of the held-out image that it matches.
    dropped_copies: dict[str, str]  # These are not in the shards.
    kept_copies: dict[str, str]  # These are: the splits are published, or the shards predate version 4.
    # Version 1 has none of the following.
    limit: int | None = None  # The N of --limit N, if it left images out.
    split_origin: str | None = None  # Where the split came from, in words.
    notes: list[str] = field(default_factory=list)  # What the listing left out, merged or passed over.
    layout: str | None = None  # The source's layout, in words. Versions 1 and 2 lack it.

    def write(self, folder: Path) -> None:
        FORMAT.write(folder / FILENAME, asdict(self))


def verify_prepared(folder: Path, checksums: dict[str, str]) -> None:
    with ThreadPoolExecutor(16) as pool:
        try:
            list(pool.map(verify, [folder / name for name in checksums], checksums.values()))
        except DamagedError as error:
            raise DamagedError(f"{error}; the command that prepared it repairs it") from None


class Dataset:
    """A prepared folder. Making one reads its manifest, and none of its shards."""

    def __init__(self, folder: Path) -> None:
        path = folder / FILENAME
        require(path.is_file(), f"{folder} has no {FILENAME}; run tools/prepare.py --out {folder}, or let it finish")
        content = FORMAT.read(path)
        try:
            splits = {name: Summary(**content["splits"][name]) for name in ("train", "val")}
            self.folder, self.manifest = folder, Manifest(**{**content, "splits": splits})
        except (KeyError, TypeError):
            raise DamagedError(f"{path} is damaged; run tools/prepare.py again") from None

    def verify(self, *splits: str) -> None:
        """Check every byte of these splits against the manifest."""
        files = {name: value for split in splits for name, value in self.manifest.splits[split].files.items()}
        verify_prepared(self.folder, files)

    def load_signatures(self, split: str) -> np.ndarray | None:
        """Return the signatures of a split's images in shard order, or None if the dataset was prepared without any."""
        name = SIGNATURE_FILENAME.format(split=split)
        if name not in self.manifest.signature_files:
            return None
        verify_prepared(self.folder, {name: self.manifest.signature_files[name]})
        return np.load(self.folder / name, allow_pickle=False)

    def require_training_images(self) -> None:
        require(
            self.manifest.splits["train"].images,
            f"{self.folder} holds validation images alone, so it serves only for scoring; prepare a source that has "
            "training images into another folder",
        )

    def require_encoders(self, resolution: int, fingerprints: dict[str, str]) -> None:
        made = self.manifest
        require(
            made.resolution == resolution,
            f"the shards in {self.folder} have resolution {made.resolution}, not {resolution}",
        )
        for role, fingerprint in fingerprints.items():
            require(
                made.fingerprints[role] == fingerprint,
                f"the shards in {self.folder} were made with another encoder than encoders.{role}: "
                f"{made.encoders[role]} (weights {made.fingerprints[role]}, not {fingerprint})",
            )

    def shards(self, name: str) -> list[Path]:
        return [self.folder / file for file in self.manifest.splits[name].files if file.endswith(".tar")]

    def split(self, name: str, only: Path | None = None) -> Split:
        channels, *sides = self.manifest.latent_shape
        return Split([only] if only else self.shards(name), (2 * channels, *sides))
