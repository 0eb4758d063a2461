"""Writing the shards. Each leaves a receipt, so that a rerun redoes only what is missing, stale or damaged."""

import hashlib
import math
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from icfg.datasets.images import crop_image
from icfg.datasets.manifest import Summary
from icfg.datasets.prefetch import prefetch
from icfg.datasets.preparation.arrays import remove_arrays
from icfg.datasets.preparation.encoding import (
    THREADS,
    EmbedCaptions,
    EncodedImage,
    ShardEncoder,
    Skip,
    encode_records,
    image_batches,
)
from icfg.datasets.shards import Record, index_name, write_shard
from icfg.datasets.sources import Item, Source
from icfg.datasets.sources.items import read_in_order
from icfg.runtime.errors import DamagedError, UserError
from icfg.runtime.files import Format, digest, verify

RECEIPT = Format("icfg-receipt", 1)
RECEIPTS = "receipts"


@dataclass(frozen=True)
class Receipt:
    """What a finished shard was made from, what it holds and what it skipped."""

    plan: str
    summary: Summary
    skipped: dict[str, str]


@dataclass(frozen=True)
class Shard:
    """A shard that is planned. It may or may not be on the disk."""

    split: str
    path: Path
    items: list[Item]
    plan: str  # A digest of the settings and the listing, which knows an image's size but not its bytes.

    @property
    def receipt(self) -> Path:
        return self.path.parent / RECEIPTS / f"{self.path.stem}.json"

    def read_receipt(self) -> Receipt | None:
        try:
            content = RECEIPT.read(self.receipt)
            return Receipt(content["plan"], Summary(**content["summary"]), content["skipped"])
        except (FileNotFoundError, DamagedError, KeyError, TypeError):
            return None

    def is_whole(self, receipt: Receipt) -> bool:
        try:
            for name, expected in receipt.summary.files.items():
                verify(self.path.with_name(name), expected)
        except DamagedError:
            return False
        return True

    def source_content(self, skipped: Container[str], resolution: int) -> str:
        """Return the `Summary.content` that writing it now would give. Only the `skipped` images are decoded."""

        def describe(item: Item) -> tuple[object, ...] | None:
            try:
                data = item.read()
                if item.name in skipped:
                    crop_image(data, resolution)
            except (UserError, OSError):
                return None
            return item.identity(hashlib.sha256(data).hexdigest())

        return digest([*filter(None, prefetch(describe, read_in_order(self.items), THREADS, ahead=4 * THREADS))])

    def write(self, encoder: ShardEncoder, embed_captions: EmbedCaptions, resolution: int, skip: Skip) -> Receipt:
        """Encode the items, and write the shard and then its receipt."""
        skipped: dict[str, str] = {}
        contents: list[tuple[object, ...]] = []
        r, lengths = [], Counter[str]()

        def note(name: str, reason: str) -> None:
            skipped[name] = reason
            skip(name, reason)

        def encode_images() -> Iterator[EncodedImage]:
            stream = image_batches(self.items, resolution, encoder.device, encoder.batch_size, note)
            for items, checksums, images in stream:
                contents.extend(item.identity(checksum) for item, checksum in zip(items, checksums, strict=True))
                yield from map(EncodedImage, items, *encoder.encode_images(images))

        def records() -> Iterator[Record]:
            for record in encode_records(encode_images(), embed_captions, encoder.tokenize):
                r.extend(record.r)
                lengths.update(str(len(tokens)) for tokens in record.tokens)
                yield record

        files = write_shard(self.path, records())
        summary = Summary(len(contents), len(r), math.fsum(r), digest(contents), dict(lengths), files)
        receipt = Receipt(self.plan, summary, skipped)
        RECEIPT.write(self.receipt, asdict(receipt))
        return receipt


def plan_shards(source: Source, out: Path, settings: object) -> list[Shard]:
    """Cut each split into about 64 shards of 32 to 2,048 images. The cut depends on the source alone."""
    shards = []
    for split, items in source.splits.items():
        size = min(2048, max(32, math.ceil(len(items) / 64)))
        for number, start in enumerate(range(0, len(items), size)):
            part = items[start : start + size]
            plan = digest([settings, [item.identity(item.name, item.size) for item in part]])
            shards.append(Shard(split, out / f"{split}-{number:06d}.tar", part, plan))
    return shards


def unplanned_receipts(out: Path, shards: list[Shard]) -> set[Path]:
    return {*(out / RECEIPTS).glob("*-[0-9][0-9][0-9][0-9][0-9][0-9].json")} - {shard.receipt for shard in shards}


def remove_unplanned(out: Path, shards: list[Shard]) -> None:
    """Delete the shards of an unfinished preparation that was cut another way."""
    for receipt in unplanned_receipts(out, shards):
        remove_arrays(out / f"{receipt.stem}.tar")
        for path in (out / f"{receipt.stem}.tar", out / index_name(receipt.stem), receipt):
            path.unlink(missing_ok=True)


def combined(parts: list[Summary]) -> Summary:
    lengths = sum((Counter(part.token_counts) for part in parts), Counter[str]())
    return Summary(
        images=sum(part.images for part in parts),
        captions=sum(part.captions for part in parts),
        r_sum=math.fsum(part.r_sum for part in parts),
        content=digest([part.content for part in parts]),
        token_counts={length: lengths[length] for length in sorted(lengths, key=int)},
        files={name: checksum for part in parts for name, checksum in part.files.items()},
    )
