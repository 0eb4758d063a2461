"""Finds each sample's nearest training image, by the distance between their latents, which the shards hold."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from icfg.datasets.loader import batches
from icfg.datasets.shards import Split
from icfg.runtime.precision import without_tf32

NEIGHBOURS = 10  # The nearest distance is divided by the mean of this many next ones.
NEAR_COPY = 1 / 3  # A ratio below this marks a near copy.
BLOCK_VALUES = 2**25  # Latents are compared in blocks of about this many values, which take 128 MB.
MAX_BLOCK_IMAGES = 4096


@dataclass(frozen=True)
class Match:
    """The training image that is nearest to one sample."""

    position: int  # Its place in the training split.
    mirrored: bool  # Whether it is the sample's mirror image that is nearest to it.
    distance: float  # The root mean square of the difference of the two latents.
    ratio: float  # `distance` over the mean distance of the next nearest training images.


def latent_means(split: Split, positions: Iterable[int]) -> Tensor:
    """Return the stored latents of these images, without their variances."""
    moments = np.stack([split[position].moments for position in positions])
    return torch.from_numpy(moments).chunk(2, dim=1)[0].float()


def block_size(latent_values: int) -> int:
    """Return the number of images in one block."""
    return max(1, min(MAX_BLOCK_IMAGES, BLOCK_VALUES // latent_values))


def nearest_training_images(views: Tensor, train: Split) -> Iterator[Match]:
    """Yield the match of each sample, after one pass over the training split.

    `views` holds the latents, (views, samples, channels, side, side). A second view is of the mirrored samples.
    The distance itself says little, because a dull image is near to everything. Its ratio does not have that fault.
    """
    queries, count = views.flatten(2), min(NEIGHBOURS + 1, len(train))
    distances = queries.new_empty(queries.shape[1], 0)
    codes = distances.long()  # Each is twice the position, plus 1 if it is the mirrored view that matches.
    for positions in batches(len(train), block_size(queries.shape[2])):
        block = latent_means(train, positions).flatten(1).to(queries.device)
        with without_tf32():
            new, view = torch.stack([torch.cdist(each, block) for each in queries]).min(dim=0)
        new_codes = 2 * torch.arange(positions.start, positions.stop, device=view.device) + view
        distances, codes = torch.cat([distances, new], dim=1), torch.cat([codes, new_codes], dim=1)
        distances, order = distances.topk(min(count, distances.shape[1]), largest=False)
        codes = codes.gather(1, order)
    distances /= queries.shape[2] ** 0.5
    # If all the nearest images are exact copies, their distances are rounding errors. A floor keeps that ratio low.
    typical = distances[:, 1:].mean(dim=1).maximum(0.01 * queries[0].square().mean(dim=1).sqrt()).clamp(min=1e-12)
    for code, distance, scale in zip(codes[:, 0].tolist(), distances[:, 0].tolist(), typical.tolist(), strict=True):
        yield Match(code // 2, bool(code % 2), distance, distance / scale)
