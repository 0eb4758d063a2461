"""Writing the arrays beside the shards. A rerun writes only what is missing, stale or damaged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from icfg.datasets.arrays import FOLDER_PATTERNS, ArrayFolder
from icfg.datasets.preparation.encoding import group_by_caption_count, image_batches, refuse_unreadable
from icfg.datasets.shards import Record
from icfg.datasets.sources import Item
from icfg.runtime import processes
from icfg.runtime.errors import require
from icfg.runtime.files import Format, checksum, replacing


class ArrayWriter:
    """Appends arrays to one shard's file, in float16. The caller sets `counts`, the number of arrays of each image."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self.counts: list[int] = []
        self.shape: list[int] = []
        self.array_count = 0

    def append_arrays(self, arrays: Tensor) -> None:
        arrays = arrays.half().cpu()
        require(arrays.isfinite().all(), f"the values for {self._name} are not finite in float16")
        self._file.write(arrays.numpy().tobytes())
        self.shape, self.array_count = list(arrays.shape[1:]), self.array_count + len(arrays)


@contextmanager
def open_array_writer(path: Path, format: Format, plan: str, fingerprint: str | None) -> Iterator[ArrayWriter]:
    """Yield a writer for `path`. If the block succeeds, replace the file atomically and then write its receipt."""
    name = path.parent.name
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial, partial.open("wb") as file:
        writer = ArrayWriter(file, name)
        yield writer
        is_complete = writer.array_count == sum(writer.counts)
        require(is_complete, f"{name} needs one array for each input, along the first dimension")
    receipt = {"plan": plan, "shape": writer.shape, "checksum": checksum(path), "counts": writer.counts}
    if fingerprint:
        receipt["fingerprint"] = fingerprint
    format.write(path.with_suffix(".json"), receipt)


def remove_arrays(shard: Path) -> None:
    """Delete the arrays of a shard whose images may change. The plan, by which they are known, would not show that."""
    for pattern in FOLDER_PATTERNS:
        for suffix in (".json", ".f16"):
            for path in shard.parent.glob(f"{pattern}/{shard.stem}{suffix}"):
                path.unlink()


def write_text_states(folder: ArrayFolder, encode: Callable[[list[str]], Iterable[Tensor]]) -> None:
    """Store the text states of every training caption. `encode` yields them in batches. Every rank must call this."""

    def encode_shard(records: list[Record]) -> Iterator[Tensor]:
        for group in group_by_caption_count(records, lambda record: len(record.captions)):
            yield from encode([caption for record in group for caption in record.captions])

    _write_shards(folder, encode_shard, count=lambda record: len(record.captions), fingerprint=None)


def write_features(
    folder: ArrayFolder,
    extract: Callable[[Tensor], Tensor],
    fingerprint: str,
    items: Sequence[Item],
    device: torch.device,
    batch_size: int,
    mirrored: bool = False,
) -> None:
    """Store an array for every training image, as cropped for the shards. Every rank must call this."""
    by_name = {item.name: item for item in items}
    resolution = folder.dataset.manifest.resolution

    def features(records: list[Record]) -> Iterator[Tensor]:
        wanted = [by_name[record.name] for record in records]
        for _, _, images in image_batches(wanted, resolution, device, batch_size, refuse_unreadable):
            yield extract(images.flip(-1) if mirrored else images)

    _write_shards(folder, features, count=lambda record: 1, fingerprint=fingerprint)


def _write_shards(
    folder: ArrayFolder,
    compute: Callable[[list[Record]], Iterable[Tensor]],
    count: Callable[[Record], int],
    fingerprint: str | None,
) -> None:
    dataset = folder.dataset

    def is_current(shard: Path) -> bool:
        receipt, path = folder.read_receipt(shard), folder.path(shard)
        if receipt is None or receipt.get("fingerprint") != fingerprint:
            return False
        return path.is_file() and checksum(path) == receipt["checksum"]

    @torch.no_grad()
    def write(shard: Path) -> None:
        split, path = dataset.split("train", only=shard), folder.path(shard)
        records = [split[position] for position in range(len(split))]
        with open_array_writer(path, folder.format, dataset.manifest.plan, fingerprint) as writer:
            writer.counts = [count(record) for record in records]
            for arrays in compute(records):
                writer.append_arrays(arrays)

    def write_share() -> None:
        for shard in processes.progress(processes.share(dataset.shards("train")), folder.name):
            if not is_current(shard):
                write(shard)

    processes.all_ranks_run(write_share)
