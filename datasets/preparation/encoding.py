"""From listed images to records. Images are decoded on threads, and encoded in batches."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from icfg.datasets.images import crop_image
from icfg.datasets.prefetch import prefetch
from icfg.datasets.shards import Record
from icfg.datasets.sources import Item
from icfg.datasets.sources.items import read_in_order
from icfg.runtime.errors import UserError, describe, require

THREADS = min(16, os.cpu_count() or 1)  # They read and decode the images.
CAPTION_GROUP_SIZE = 1024  # Captions that are encoded together. A larger group has more common prefixes.

Skip = Callable[[str, str], None]  # Called with the name of an image that cannot be used, and the reason.
EmbedCaptions = Callable[[list[str]], Tensor]  # Returns one embedding for each caption, on the CPU.
T = TypeVar("T")


class ShardEncoder(Protocol):
    """The networks that preparation is handed."""

    device: torch.device
    batch_size: int
    stride: int  # The pixels of an image's side for each of the latent's.
    channels: int
    max_tokens: int
    names: dict[str, str]
    fingerprints: dict[str, str]

    def compile(self) -> None: ...

    def tokenize(self, caption: str) -> list[int]: ...

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images' moments and their embeddings, both on the CPU."""

    def embed_captions(self, captions: Sequence[str]) -> Tensor:
        """Return the captions' embeddings, on the CPU."""


class EncodedImage(NamedTuple):
    """An item with the outputs of `ShardEncoder.encode_images`."""

    item: Item
    moments: Tensor
    embedding: Tensor


def image_batches(
    items: Sequence[Item],
    resolution: int,
    device: torch.device,
    batch_size: int,
    skip: Skip,
    resample: Resampling = Resampling.LANCZOS,
) -> Iterator[tuple[list[Item], list[str], Tensor]]:
    """Yield batches of the items that decode, with their files' checksums and their uint8 images."""

    def load(item: Item) -> tuple[Item, str, np.ndarray] | tuple[Item, str, None]:
        try:
            data = item.read()
            return item, hashlib.sha256(data).hexdigest(), crop_image(data, resolution, item.original_size, resample)
        except (UserError, OSError) as error:
            return item, describe(error), None

    def decoded() -> Iterator[tuple[Item, str, np.ndarray]]:
        for item, checksum_or_reason, image in prefetch(load, read_in_order(items), THREADS, ahead=3 * batch_size):
            if image is None:
                skip(item.name, checksum_or_reason)
            else:
                yield item, checksum_or_reason, image

    stream = decoded()
    while batch := list(islice(stream, batch_size)):
        kept, checksums, images = zip(*batch, strict=True)
        yield list(kept), list(checksums), torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2)


def get_skip_limit(image_count: int) -> int:
    """Return how many of `image_count` images may be unusable before preparation fails."""
    return max(10, image_count // 100)


def refuse_unreadable(name: str, reason: str) -> None:
    """The `skip` for images that the shards already hold."""
    raise UserError(f"{name} is in the shards but can no longer be read: {reason}")


def group_by_caption_count(images: Iterable[T], count_captions: Callable[[T], int]) -> Iterator[list[T]]:
    """Split a shard's images into consecutive groups. All but the last have `CAPTION_GROUP_SIZE` captions or more.

    The groups decide the rounding of r and of the text cache. They depend on the shard alone, so the results depend
    neither on the number of processes nor on interruptions.
    """
    group, caption_count = [], 0
    for image in images:
        group.append(image)
        caption_count += count_captions(image)
        if caption_count >= CAPTION_GROUP_SIZE:
            yield group
            group, caption_count = [], 0
    if group:
        yield group


def encode_records(
    images: Iterable[EncodedImage], embed_captions: EmbedCaptions, tokenize: Callable[[str], list[int]]
) -> Iterator[Record]:
    """Yield the record of each image, with the similarity r of each of its captions."""
    for group in group_by_caption_count(images, lambda image: len(image.item.captions)):
        embeddings = embed_captions([caption for image in group for caption in image.item.captions])
        by_image = embeddings.split([len(image.item.captions) for image in group])
        for (item, moments, image_embedding), text_embeddings in zip(group, by_image, strict=True):
            r = text_embeddings @ image_embedding
            finite = moments.isfinite().all() and r.isfinite().all()
            require(finite, f"the encoders' outputs for {item.name} are not finite")
            tokens = [tokenize(caption) for caption in item.captions]
            yield Record(item.name, list(item.captions), tokens, r.tolist(), moments.numpy())
