"""Taking the reference statistics of real images, shared among the processes and in constant memory."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from icfg.datasets.manifest import Dataset
from icfg.datasets.preparation.encoding import Skip, image_batches, refuse_unreadable
from icfg.datasets.sources import Item
from icfg.evaluation.extraction import CheckedPrompts, Crop, LoadedExtractor, on_device
from icfg.evaluation.metrics import KEPT_FEATURES
from icfg.evaluation.reference import SUBSET_SEED_KEY, Reference, load_reference, origin_of, reference_path
from icfg.evaluation.subsets import select_subset
from icfg.runtime import processes
from icfg.runtime.errors import UserError, require

MAX_FEATURES = 8192  # The covariance of this many takes 0.5 GB.
SUBSET_SEED = 0
CAPTIONS_REMEDY = "evaluation.reference has no captions, so prepare the images with captions and pass --data.path"


def write_missing_reference(
    dataset: Dataset, extractor: LoadedExtractor, items: Sequence[Item], batch_size: int
) -> None:
    """Write the extractor's statistics, unless the data set has some that fit. Every rank must call this."""
    if processes.all_ranks_wait_for_main(lambda: _has_reference(dataset, extractor)):
        return
    require(
        len(items) > 1, "reference statistics need two validation images; add some, or set evaluation.metrics to []"
    )
    crop, origin = extractor.get_crop(dataset.manifest.resolution), origin_of(dataset, extractor)
    reference = compute_reference(extractor, items, crop, origin, batch_size, refuse_unreadable, distributed=True)
    processes.all_ranks_wait_for_main(lambda: reference.write(reference_path(dataset, extractor.name)))


def compute_reference(
    extractor: LoadedExtractor,
    items: Sequence[Item],
    crop: Crop,
    origin: dict[str, Any],
    batch_size: int,
    refuse_image: Skip,
    distributed: bool,
) -> Reference:
    """Compute the extractor's statistics. If `distributed`, the ranks share the work, and every rank must call this."""
    if extractor.reference_limit and len(items) > extractor.reference_limit:
        items, subset_origin = _limit_items(items, extractor.reference_limit)
        origin = origin | subset_origin
    count = len(items)
    kept_count = min(extractor.reference_limit or KEPT_FEATURES, count)
    kept_names = {items[index * count // kept_count].name for index in range(kept_count)}
    all_blocks = [items[start : start + batch_size] for start in range(0, count, batch_size)]
    blocks = processes.share(all_blocks) if distributed else all_blocks

    def accumulate() -> tuple[Tensor, Tensor, list[str], Tensor]:
        """Return the sum of this process's features, the sum of their outer products, and the named rows to keep."""
        device = processes.join().device
        total = products = torch.zeros((), dtype=torch.float64, device=device)
        own_items = [item for block in blocks for item in block]
        names = [item.name for item in own_items if item.name in kept_names]
        kept, filled = torch.empty(0), 0
        stream = image_batches(own_items, crop.resolution, device, batch_size, refuse_image, crop.resample)
        with on_device([extractor], device):
            for batch, _, images in processes.progress(stream, extractor.name, total=len(blocks)):
                prompts = CheckedPrompts(batch, CAPTIONS_REMEDY)
                features = extractor(images, list(prompts) if batch[0].captions else prompts).double()
                require(
                    features.ndim == 2 and features.shape[1] <= MAX_FEATURES,
                    f"to have a reference, {extractor.name} must give (images, features), with at most "
                    f"{MAX_FEATURES:,} features; it gives {tuple(features.shape)}",
                )
                total, products = total + features.sum(dim=0), products + features.T @ features
                if kept.ndim == 1:  # The rows go into one tensor, because many small ones would fragment the heap.
                    kept = torch.empty(len(names), features.shape[1])
                rows = features.cpu()[[item.name in kept_names for item in batch]]
                kept[filled : filled + len(rows)] = rows
                filled += len(rows)
        return total.cpu(), products.cpu(), names, kept

    shares = processes.all_ranks_gather(accumulate) if distributed else [accumulate()]
    totals, products, names, kept = zip(*shares, strict=True)
    mean = sum(totals[1:], start=totals[0]) / count
    rows = {name: row for share in zip(names, kept, strict=True) for name, row in zip(*share, strict=True)}
    tensors = {
        "mean": mean,
        "covariance": (sum(products) - count * mean.outer(mean)) / (count - 1),
        "features": torch.stack([rows[name] for name in sorted(rows)]),
    }
    return Reference(tensors, origin, count)


def _limit_items(items: Sequence[Item], limit: int) -> tuple[list[Item], dict[str, int]]:
    """Return `limit` of the items in their own order, in which archives are read, and what to add to the origin.

    CMMD's published code takes the first names, so names that differ only in a serial number, like COCO's, do too.
    Other names may sort by class, and get a seeded subset.
    """
    names = sorted(item.name for item in items)
    is_one_series = len({re.sub(r"[0-9]*\.\w+$", "", name) for name in names}) == 1
    selected = set(names[:limit] if is_one_series else select_subset(names, limit, SUBSET_SEED))
    return [item for item in items if item.name in selected], {} if is_one_series else {SUBSET_SEED_KEY: SUBSET_SEED}


def _has_reference(dataset: Dataset, extractor: LoadedExtractor) -> bool:
    try:
        load_reference(dataset, extractor)
    except UserError:
        return False
    return True
