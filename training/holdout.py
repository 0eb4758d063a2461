"""`tools/prepare.py --held_out_from`: a validation split without the images that some weights were trained on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from icfg.datasets.preparation.duplicates import all_ranks_compute_signatures, stack_signatures
from icfg.datasets.preparation.encoding import image_batches, refuse_unreadable
from icfg.datasets.sources import Item, Source
from icfg.evaluation.image_search import QueryImages, search_images
from icfg.evaluation.overlap import fill_unrecorded
from icfg.models.autoencoder import Autoencoder, autoencoder_batch_size, load_autoencoder
from icfg.runtime import processes
from icfg.runtime.errors import require, warn_for_all
from icfg.storage.lineage import Lineage, read_lineage
from icfg.storage.locate import all_ranks_load_weights
from icfg.training.config import Config

MIN_VALIDATION_IMAGES = 2  # Reference statistics need a covariance.
AUTOENCODER_BATCH_SIZE = 10


def all_ranks_hold_out_from(source: Source, weights_name: str, config: Config) -> Source:
    """Remove the validation images that the weights or their ancestors were trained on.

    In a seeded split they become training images, and images that an ancestor held out replace them. In a declared
    split they become test images, so that they stay out of training.
    """
    train, val = source.splits["train"], source.splits["val"]
    is_seeded = source.report.held_out_by_seed and bool(train)
    with all_ranks_load_weights(weights_name) as loaded:
        lineage = processes.all_ranks_run(
            lambda: fill_unrecorded(read_lineage(loaded.checkpoint, weights_name), config.lineage)
        )
        removed = _all_ranks_find_items(val, lineage, "train", config, warn=True)
        replacements: list[Item] = []
        if removed and is_seeded:
            candidates = _all_ranks_find_items(train, lineage, "val", config)
            trained = _all_ranks_find_items(candidates, lineage, "train", config)
            candidates = _subtract_items(candidates, trained)
            count = min(len(removed), len(candidates))
            replacements = [candidates[index * len(candidates) // count] for index in range(count)]
    if not removed:
        return source

    new_val = _sort_items([*_subtract_items(val, removed), *replacements])
    require(
        len(new_val) >= MIN_VALIDATION_IMAGES,
        f"--held_out_from {weights_name} was trained on {len(removed):,} of the {len(val):,} validation images, which "
        f"leaves {len(new_val)}; expected at least {MIN_VALIDATION_IMAGES}. Add a validation split of new images",
    )
    note = f"validation images removed because the --held_out_from weights were trained on them: {len(removed):,}"
    if is_seeded:
        note += f"; images that those weights held out, and that replace them: {len(replacements):,}"
        train = _sort_items([*_subtract_items(train, replacements), *removed])
    return replace(
        source,
        splits={"train": train, "val": new_val},
        test_images=source.test_images if is_seeded else [*source.test_images, *removed],
        report=replace(source.report, notes=[*source.report.notes, note]),
    )


def _all_ranks_find_items(
    items: Sequence[Item], lineage: Lineage, split: str, config: Config, warn: bool = False
) -> list[Item]:
    """Return the items that have a copy in `split` of any dataset of `lineage`."""
    signatures = all_ranks_compute_signatures(items, "candidate")
    items = [item for item in items if item.name in signatures]  # Writing the shards skips the undecodable ones.
    device, resolution = processes.join().device, config.data.resolution

    @cache
    def get_autoencoder() -> Autoencoder:
        return load_autoencoder(config.encoders.autoencoder).to(device)

    @torch.no_grad()
    def encode_items(indices: range) -> Tensor:
        batch_size = autoencoder_batch_size(AUTOENCODER_BATCH_SIZE, resolution)
        stream = image_batches(items[indices.start : indices.stop], resolution, device, batch_size, refuse_unreadable)
        return torch.cat([get_autoencoder().encode(images).chunk(2, dim=1)[0].float() for _, _, images in stream])

    def compute_mask() -> np.ndarray:
        stacked = stack_signatures([signatures[item.name] for item in items])
        queries = QueryImages(len(items), stacked, resolution, lambda: get_autoencoder().fingerprint, encode_items)
        masks = [search_images(queries, training_set, split, config.lineage.data_paths) for training_set in lineage]
        if warn and any(mask is None for mask in masks):  # Training and scoring refuse it, with the remedies.
            warn_for_all(
                "--held_out_from: a training set of these weights has no image signatures, and its shards were not "
                "found, so its images stay in the validation split; give its location as --lineage.data_paths '[DIR]'"
            )
        return np.any([np.zeros(len(items), bool), *(mask for mask in masks if mask is not None)], axis=0)

    return list(compress(items, processes.all_ranks_wait_for_main(compute_mask)))


def _subtract_items(items: Sequence[Item], excluded: Sequence[Item]) -> list[Item]:
    excluded_names = {item.name for item in excluded}
    return [item for item in items if item.name not in excluded_names]


def _sort_items(items: Sequence[Item]) -> list[Item]:
    return sorted(items, key=lambda item: item.name)
