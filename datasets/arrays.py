"""Arrays that are stored beside the training shards: the text cache, per-image features, and mirrored latents.

For each shard, NAME.f16 holds the arrays in order. NAME.json holds their shape, and how many each image has.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from icfg.datasets.manifest import Dataset, verify_prepared
from icfg.datasets.reader import Reader
from icfg.runtime.errors import DamagedError
from icfg.runtime.files import Format, digest
from icfg.runtime.plugin_code import code_digest
from icfg.runtime.sections import settings_that_count

TEXT_STATES = Format("icfg-text-states", 1)
IMAGE_FEATURES = Format("icfg-features", 1)
MIRRORED_MOMENTS = Format("icfg-mirrored-moments", 1)
FOLDER_PATTERNS = ("text-states-*", "features-*", "mirrored-moments")

Receipt = dict[str, Any]


def format_text_states_name(tokens: int) -> str:
    """Return the directory name of the text cache of the shards' own CLIP."""
    return f"text-states-{tokens}"


def get_array_path(shard: Path, directory_name: str) -> Path:
    return shard.parent / directory_name / f"{shard.stem}.f16"


@dataclass(frozen=True)
class ArrayFolder:
    """The place of one kind of array in a prepared data set. It need not exist yet."""

    dataset: Dataset
    name: str
    format: Format

    @classmethod
    def of_text_states(cls, dataset: Dataset, tokens: int, states_key: str) -> "ArrayFolder":
        """Return the folder of a text encoder's states. Deleting it only makes the steps slower."""
        is_shards_own = states_key == dataset.manifest.fingerprints["clip"]
        suffix = "" if is_shards_own else f"-{digest(states_key)}"
        return cls(dataset, format_text_states_name(tokens) + suffix, TEXT_STATES)

    @classmethod
    def of_feature(cls, dataset: Dataset, name: str, feature: object, mirrored: bool = False) -> "ArrayFolder":
        """Return the folder of a feature. Each version of its settings and its code has its own."""
        version = digest([settings_that_count(feature), code_digest(feature)])
        return cls(dataset, f"features-{name}-{version[:8]}{'-mirrored' if mirrored else ''}", IMAGE_FEATURES)

    @classmethod
    def of_mirrored_moments(cls, dataset: Dataset) -> "ArrayFolder":
        """Return the folder of the mirrored images' latents. A VAE does not encode those as mirrored latents."""
        return cls(dataset, "mirrored-moments", MIRRORED_MOMENTS)

    def path(self, shard: Path) -> Path:
        return get_array_path(shard, self.name)

    def read_receipt(self, shard: Path) -> Receipt | None:
        """Return what a shard's file holds, if that was finished and made for this data set."""
        try:
            receipt = self.format.read(self.path(shard).with_suffix(".json"))
        except (FileNotFoundError, DamagedError):
            return None
        return receipt if receipt.get("plan") == self.dataset.manifest.plan else None

    def open(self) -> "Arrays | None":
        """Return the arrays, if one and the same network has made them for every shard."""
        receipts = {}
        for shard in self.dataset.shards("train"):
            receipt = self.read_receipt(shard)
            if receipt is None:
                return None
            receipts[self.path(shard)] = receipt
        fingerprints = {receipt.get("fingerprint") for receipt in receipts.values()}
        return Arrays(receipts) if len(fingerprints) == 1 else None


class Arrays:
    """Reads the arrays of one folder by the position of their image. Threads may share it."""

    def __init__(self, receipts: dict[Path, Receipt]) -> None:
        first = next(path for path, receipt in receipts.items() if receipt["counts"])
        self.folder, self.shape = first.parent, tuple(receipts[first]["shape"])
        self.fingerprint: str | None = receipts[first].get("fingerprint")
        self._files = Reader(list(receipts))
        self._bytes_each = 2 * int(np.prod(self.shape))
        self._checksums = {path.name: receipt["checksum"] for path, receipt in receipts.items()}
        counts = [np.array(receipt["counts"], np.int32) for receipt in receipts.values()]
        self._file_of = np.repeat(np.arange(len(counts), dtype=np.int32), [len(each) for each in counts])
        self._first_array = np.concatenate([each.cumsum() - each for each in counts])

    def verify(self) -> None:
        verify_prepared(self.folder, self._checksums)

    def read(self, position: int, caption: int = 0) -> np.ndarray:
        """Return the array of an image, or of one of its captions."""
        start = (int(self._first_array[position]) + caption) * self._bytes_each
        data = self._files.read(int(self._file_of[position]), start, self._bytes_each)
        return np.frombuffer(data, "<f2").reshape(self.shape)
