"""Loading the extractors behind some metrics, each once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from icfg.datasets.config import CROP
from icfg.datasets.sources import Item
from icfg.evaluation.metrics import Extractor, Metric, MetricContext
from icfg.runtime.errors import require
from icfg.runtime.fingerprints import network_fingerprint
from icfg.runtime.seeding import seeded


@dataclass(frozen=True)
class Crop:
    """How an image file becomes an extractor's input: its center square is resized to `resolution` with `resample`."""

    resolution: int
    resample: Resampling
    description: str  # Reference statistics and protocols store this.


@dataclass(frozen=True)
class LoadedExtractor:
    """An extractor, with the names by which its statistics and scores are known."""

    function: Extractor
    name: str  # Its file of reference statistics is named after this.
    fingerprint: str | None
    needs_reference: bool
    file_crop: Crop | None = None  # With None, image files are cropped as for the shards.
    reference_limit: int | None = None  # If set, the reference has at most this many images, with all their features.

    def get_crop(self, resolution: int) -> Crop:
        return self.file_crop or Crop(resolution, Resampling.LANCZOS, CROP)

    @torch.no_grad()
    def __call__(self, images: Tensor, prompts: Sequence[str]) -> Tensor:
        values = self.function(images, prompts)
        has_a_row_each = isinstance(values, Tensor) and values.shape[:1] == images.shape[:1]
        require(has_a_row_each, f"the extractor of {self.name} must return a tensor with a row for each image")
        return values.contiguous()


class CheckedPrompts(Sequence[str]):
    """The prompts of a batch. Reading one that is unknown is an error, so no metric can score against a blank."""

    def __init__(self, items: Sequence[Item], remedy: str) -> None:
        self._items, self._remedy = items, remedy

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return CheckedPrompts(self._items[index], self._remedy)
        item = self._items[index]
        require(item.captions, f"a metric reads the prompts, and {item.name} has none; {self._remedy}")
        return item.captions[0]


def extractor_key(name: str, metric: Metric) -> str:
    """Return the key under which the metric's extractor runs. A subclass with its own `load` inherits no key."""
    return _declared_key(metric) or name


def _declared_key(metric: Metric) -> str | None:
    loader = next(base for base in type(metric).__mro__ if "load" in vars(base))
    return vars(loader).get("extractor_key")


def load_extractors(context: MetricContext, references_only: bool = False) -> dict[str, LoadedExtractor]:
    """Load the extractors of the chosen metrics, by key. `references_only` takes those that preparation runs."""
    loaded = {}
    for name, metric in context.settings.entries("metrics").items():
        key = extractor_key(name, metric)
        if key in loaded or (references_only and not metric.needs_reference):
            continue
        with seeded(0):  # An extractor with random weights is then the same in every process and every job.
            function = metric.load(context)
        if isinstance(function, nn.Module):
            function.eval()
        if _declared_key(metric) and hasattr(function, "fingerprint"):  # A shared extractor names itself.
            fingerprint = function.fingerprint
            file_name = getattr(function, "statistics_name", f"{key}-{fingerprint}")
            crop, limit = getattr(function, "file_crop", None), getattr(function, "reference_limit", None)
        else:
            fingerprint = network_fingerprint(metric, function)
            file_name, crop, limit = f"{key}-{fingerprint}", None, None
        loaded[key] = LoadedExtractor(function, file_name, fingerprint, metric.needs_reference, crop, limit)
    return loaded


@contextmanager
def on_device(extractors: Iterable[LoadedExtractor], device: torch.device) -> Iterator[None]:
    """Move the extractors to the device for the block. Otherwise they wait in host memory, out of training's way."""
    networks = nn.ModuleList(each.function for each in extractors if isinstance(each.function, nn.Module))
    try:
        networks.to(device)
        yield
    finally:
        networks.cpu()
        torch.cuda.empty_cache()
