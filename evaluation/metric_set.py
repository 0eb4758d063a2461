"""The chosen metrics, loaded: from batches of images to a row of scores. Every score is taken here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import torch
from torch import Tensor

from icfg.datasets.loader import batches
from icfg.evaluation.extraction import Crop, extractor_key, load_extractors, on_device
from icfg.evaluation.image_reference import ImageReference
from icfg.evaluation.metrics import Metric, MetricContext
from icfg.evaluation.reference import NO_REFERENCE, Reference, load_reference
from icfg.runtime import processes
from icfg.runtime.errors import require
from icfg.runtime.plugin_code import code_digests
from icfg.runtime.sections import settings_that_count
from icfg.runtime.seeding import seed_torch
from icfg.storage.records import Row

JACKKNIFE_GROUPS = 10  # Each score is also taken without every tenth image, for paired intervals.

Extracted = dict[str, Tensor]  # By extractor, a row for each image.
# It is given the image numbers of one process's batches, and yields `MetricSet.extract` of each.
ExtractShare = Callable[[Sequence[range]], Iterator[Extracted]]


class MetricSet:
    """Holds the metrics' extractors and reference statistics. Making one checks that they fit the data set."""

    def __init__(self, context: MetricContext, device: torch.device, resolution: int | None = None) -> None:
        """`resolution` is the side to which image files are resized. By default it is the dataset's."""
        settings, dataset = context.settings, context.dataset
        require(settings.metrics, "evaluation.metrics is empty, so there is nothing to score")
        if resolution is None:
            assert dataset
            resolution = dataset.manifest.resolution
        self._settings, self._device = settings, device
        self._metrics: dict[str, Metric] = settings.entries("metrics")
        self._extractors = load_extractors(context)
        self.crops = {key: extractor.get_crop(resolution) for key, extractor in self._extractors.items()}
        self._references = self._load_references(context)
        self._code = code_digests(settings)  # It is read once, because the file may be edited while this job runs.

    def _load_references(self, context: MetricContext) -> dict[str, Reference]:
        settings = self._settings
        extractors = {key: extractor for key, extractor in self._extractors.items() if extractor.needs_reference}
        if not extractors:
            return {}
        if images_path := settings.get_reference_images_path():
            images = ImageReference(images_path)
            return {
                key: images.load_statistics(extractor, self.crops[key], settings.batch_size)
                for key, extractor in extractors.items()
            }
        assert context.dataset
        imported = {"inception": settings.get_statistics_path()}
        return {key: load_reference(context.dataset, each, imported.get(key)) for key, each in extractors.items()}

    @cached_property
    def protocol(self) -> Row:
        """The part of a protocol that the metrics decide. It is cached, because it hashes the references."""
        fingerprints = {
            key: extractor.fingerprint
            for key, extractor in self._extractors.items()
            if extractor.fingerprint and not extractor.needs_reference
        }
        counted = settings_that_count(self._settings)
        protocol = {
            "metrics": self._settings.metrics,
            "clip_score": fingerprints.pop("clip_score", None),  # Every stored protocol has this key.
            "references": {key: reference.identity for key, reference in self._references.items()},
            **{name: counted[name] for name in self._metrics if name in counted},
        }
        if definitions := fingerprints | self._code:
            protocol["definitions"] = definitions
        return protocol

    def on_device(self) -> AbstractContextManager[None]:
        """Move the extractors to the device for a block. `all_ranks_extract` does this by itself."""
        return on_device(self._extractors.values(), self._device)

    def extract(self, images: Tensor, prompts: Sequence[str]) -> Extracted:
        return {key: extractor(images, prompts).cpu() for key, extractor in self._extractors.items()}

    def extract_from_crops(self, images_by_crop: Mapping[Crop, Tensor], prompts: Sequence[str]) -> Extracted:
        """Like `extract`, for image files. `images_by_crop` holds the batch under each value of `self.crops`."""
        return {key: self._extractors[key](images_by_crop[crop], prompts).cpu() for key, crop in self.crops.items()}

    def all_ranks_extract(self, indices: range, extract_share: ExtractShare) -> Extracted:
        """Divide the images with these `indices` among the processes, and return the rows of all of them in order."""
        offsets = batches(len(indices), self._settings.batch_size)
        own_batches = processes.share([indices[batch.start : batch.stop] for batch in offsets])
        shares = processes.all_ranks_gather(lambda: self._collect(own_batches, extract_share))
        order = torch.tensor([number for numbers, _ in shares for number in numbers]).argsort()
        return {key: torch.cat([rows.pop(key) for _, rows in shares if rows])[order] for key in self._extractors}

    def _collect(self, own_batches: Sequence[range], extract_share: ExtractShare) -> tuple[list[int], Extracted]:
        """Return the numbers of this process's images, and their rows.

        The rows go into one tensor that is allocated at the start. A small tensor kept from each batch would lie among
        the large ones that are freed, and the heap would grow by tens of times the size of the features.
        """
        numbers = [number for batch in own_batches for number in batch]
        rows: Extracted = {}
        start = 0
        with self.on_device():
            progress = processes.progress(own_batches, "scoring")
            for batch, extracted in zip(progress, extract_share(own_batches), strict=True):
                for key, values in extracted.items():
                    if key not in rows:
                        dtype = values.dtype if values.is_floating_point() else torch.float64
                        rows[key] = torch.empty(len(numbers), *values.shape[1:], dtype=dtype)
                    rows[key][start : start + len(batch)] = values
                start += len(batch)
        return numbers, rows

    def reduce(self, extracted: Extracted, trial: bool = False) -> Row:
        """Return the scores by metric name, and what a row says about them. A trial's scores need not be finite."""
        require(all(values.isfinite().all() for values in extracted.values()), "the features are not finite")
        seed_torch(self._device, self._settings.seed)
        row: Row = {}
        too_few, jackknife, info = [], {}, {}
        for name, metric in self._metrics.items():
            key = extractor_key(name, metric)
            values = extracted[key].to(self._device, torch.float64)
            reference = self._references.get(key, NO_REFERENCE).to(self._device)
            row[name] = float(metric.reduce(values, reference))
            require(trial or math.isfinite(row[name]), f"the score {name} is not finite")
            if metric.chance() is not None:
                row[f"{name}_by_chance"] = metric.chance()
            if metric.too_few_samples(values, reference):
                too_few.append(name)
            if metric.jackknife and not trial and len(values) >= 2 * JACKKNIFE_GROUPS:
                groups = torch.arange(len(values), device=self._device) % JACKKNIFE_GROUPS
                subsets = (values[groups != group] for group in range(JACKKNIFE_GROUPS))
                jackknife[name] = [float(metric.reduce(subset, reference)) for subset in subsets]
            info[name] = {"label": metric.label, "lower_is_better": metric.lower_is_better}
        return row | {"too_few_samples": too_few, "jackknife": jackknife, "metric_info": info}
