"""Searches for images in a dataset that some weights were trained on: by signatures, or else by latents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from icfg.datasets.loader import batches
from icfg.datasets.manifest import Dataset
from icfg.datasets.signatures import find_matches
from icfg.evaluation.memorisation import NEAR_COPY, block_size, latent_means, nearest_training_images
from icfg.runtime import processes
from icfg.storage.lineage import find_dataset, load_signatures
from icfg.storage.training_sets import TrainingSet


@dataclass(frozen=True)
class QueryImages:
    """The images to search for. Their latents are loaded only if either side lacks signatures."""

    image_count: int
    signatures: np.ndarray | None
    resolution: int
    get_autoencoder_fingerprint: Callable[[], str]
    load_latents: Callable[[range], Tensor]  # From indices to the means of those images' latents.

    @classmethod
    def from_validation_split(cls, dataset: Dataset) -> "QueryImages":
        manifest, split = dataset.manifest, dataset.split("val")
        return cls(
            image_count=len(split),
            signatures=dataset.load_signatures("val"),
            resolution=manifest.resolution,
            get_autoencoder_fingerprint=lambda: manifest.fingerprints["autoencoder"],
            load_latents=partial(latent_means, split),
        )


def search_images(
    queries: QueryImages, training_set: TrainingSet, split: str, data_paths: Sequence[str]
) -> np.ndarray | None:
    """Return a boolean mask of the queries that have a copy in `split` of the dataset of `training_set`.

    Returns None if nothing comparable is stored. `data_paths` are further locations of that dataset.
    """
    if queries.signatures is not None and (signatures := load_signatures(training_set, data_paths)):
        return find_matches(queries.signatures, signatures[split]) >= 0
    dataset = find_dataset(training_set, data_paths)
    if dataset is None or not all(path.exists() for path in dataset.shards(split)):
        return None
    manifest = dataset.manifest
    if manifest.resolution != queries.resolution or manifest.splits[split].images < 2:
        return None
    if manifest.fingerprints["autoencoder"] != queries.get_autoencoder_fingerprint():
        return None
    dataset.verify(split)
    references, device, ratios = dataset.split(split), processes.join().device, []
    blocks = batches(queries.image_count, block_size(int(np.prod(manifest.latent_shape))))
    for indices in processes.progress(blocks, f"comparing latents with {dataset.folder}"):
        latents = queries.load_latents(indices)[None].to(device)
        ratios += [match.ratio for match in nearest_training_images(latents, references)]
    return np.array(ratios) < NEAR_COPY
