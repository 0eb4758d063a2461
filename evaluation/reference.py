"""Reference statistics: the features of the real validation images, and how they were taken."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from icfg.datasets.manifest import Dataset
from icfg.evaluation.distances import frechet_distance_to
from icfg.evaluation.extraction import Crop, LoadedExtractor
from icfg.runtime.errors import DamagedError, require
from icfg.runtime.files import Format, replacing
from icfg.runtime.nested import differences

FORMAT = Format("icfg-statistics", 1)
SUBSET_SEED_KEY = "subset seed"  # In the origin of statistics that were computed on a seeded subset of the images.


@dataclass(frozen=True)
class Reference:
    """The statistics of one extractor's features on the real validation images."""

    tensors: dict[str, Tensor]
    origin: dict[str, Any]  # How they were taken, as `origin_of` gives it. Imported statistics know only a part.
    count: int | None  # The number of images, if it is known.

    @property
    def mean(self) -> Tensor:
        return self._tensor("mean")

    @property
    def covariance(self) -> Tensor:
        return self._tensor("covariance")

    @property
    def features(self) -> Tensor:
        """The features of up to 10,000 of the images (30,000 for cmmd), (images, features), in float64."""
        return self._tensor("features").double()

    def _tensor(self, name: str) -> Tensor:
        require(self.tensors, "a metric that reads its reference must set needs_reference = True")
        require(
            name in self.tensors,
            f"the statistics of {self.origin['extractor']} hold no {name}; delete their file in the data's "
            "statistics/, and rerun tools/prepare.py",
        )
        return self.tensors[name]

    def frechet_distance(self, features: Tensor) -> float:
        """Return the Fréchet distance from some features, (images, features), to these."""
        return self._distance(features.mean(dim=0), features.T.cov())

    @cached_property
    def _distance(self) -> Callable[[Tensor, Tensor], float]:
        return frechet_distance_to(self.mean, self.covariance)

    def to(self, device: torch.device) -> "Reference":
        return replace(self, tensors={name: tensor.to(device) for name, tensor in self.tensors.items()})

    @property
    def checksum(self) -> str:
        return hashlib.sha256(b"".join(self.tensors[key].numpy().tobytes() for key in sorted(self.tensors))).hexdigest()

    @property
    def identity(self) -> dict[str, Any]:
        """What a protocol holds of them. Where the images are unknown, the numbers themselves tell them apart."""
        return {"images": self.checksum[:16], **self.origin, "count": self.count}

    def write(self, path: Path) -> None:
        about = FORMAT.dumps({"origin": self.origin, "count": self.count, "checksum": self.checksum})
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(
                safetensors.torch.save({k: v.contiguous() for k, v in self.tensors.items()}, {"icfg": about})
            )

    @classmethod
    def read(cls, path: Path) -> "Reference":
        try:
            with safe_open(path, "pt") as file:
                about = FORMAT.loads(file.metadata()["icfg"], path)
                reference = cls(safetensors.torch.load(path.read_bytes()), about["origin"], about["count"])
            if reference.checksum == about["checksum"]:
                return reference
        except (SafetensorError, KeyError, TypeError):
            pass
        raise DamagedError(f"{path} is damaged, or was not written by tools/prepare.py or tools/convert.py")


NO_REFERENCE = Reference({}, {}, None)


def build_origin(extractor: LoadedExtractor, crop: Crop, content_digest: str) -> dict[str, Any]:
    return {
        "extractor": extractor.name,
        "extractor weights": extractor.fingerprint,
        "resolution": crop.resolution,
        "crop": crop.description,
        "images": content_digest,
    }


def origin_of(dataset: Dataset, extractor: LoadedExtractor) -> dict[str, Any]:
    manifest = dataset.manifest
    return build_origin(extractor, extractor.get_crop(manifest.resolution), manifest.splits["val"].content)


def reference_path(dataset: Dataset, extractor_name: str) -> Path:
    return dataset.folder / "statistics" / f"{extractor_name}.safetensors"


def load_reference(dataset: Dataset, extractor: LoadedExtractor, path: Path | None = None) -> Reference:
    """Load the statistics to compare with, if they were taken as the generated images' will be."""
    remedy = (
        "; give the evaluation settings that prepared the data, or rerun tools/prepare.py with these, which keeps the "
        "shards"
    )
    remedy = "" if path else remedy
    path = path or reference_path(dataset, extractor.name)
    require(path.is_file(), f"the reference statistics {path} are missing{remedy}")
    reference, needed = Reference.read(path), origin_of(dataset, extractor)
    stored = {key: value for key, value in reference.origin.items() if key != SUBSET_SEED_KEY}
    mismatch = differences(stored, {key: needed.get(key) for key in stored})
    require(not mismatch, f"the statistics in {path} do not fit (theirs → needed): {'; '.join(mismatch)}{remedy}")
    return reference
