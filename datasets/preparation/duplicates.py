"""Finds the training images that are resized or re-encoded copies of validation or test images."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from icfg.datasets.manifest import SIGNATURE_FILENAME
from icfg.datasets.prefetch import prefetch
from icfg.datasets.preparation.encoding import THREADS, get_skip_limit
from icfg.datasets.shards import write_array
from icfg.datasets.signatures import SIGNATURE_BYTES, compute_signature, find_matches
from icfg.datasets.sources import Item, Source
from icfg.datasets.sources.items import read_in_order
from icfg.runtime import processes
from icfg.runtime.errors import UserError, require, warn_for_all
from icfg.runtime.files import checksum

BLOCK_SIZE = 1024

Signatures = dict[str, bytes]  # By image name, in the source's order. An image that cannot be decoded has no entry.


@dataclass(frozen=True)
class DuplicateSearch:
    """The result of `search_duplicates`. `Manifest` describes `dropped_copies` and `kept_copies`."""

    filtered_source: Source  # The source without `dropped_copies`.
    signatures: dict[str, Signatures]  # By split.
    dropped_copies: dict[str, str]
    kept_copies: dict[str, str]

    def write_signatures(self, output_directory: Path, skipped: Container[str]) -> dict[str, str]:
        """Write the signatures of the images in the shards, and return the checksums by file name."""
        checksums = {}
        for split, items in self.filtered_source.splits.items():
            names, signatures = [item.name for item in items if item.name not in skipped], self.signatures[split]
            unchecked = next((name for name in names if name not in signatures), None)
            require(unchecked is None, f"{unchecked} could not be read during the search for copies; run this again")
            filename = SIGNATURE_FILENAME.format(split=split)
            write_array(output_directory / filename, stack_signatures([signatures[name] for name in names]))
            checksums[filename] = checksum(output_directory / filename)
        return checksums


def search_duplicates(source: Source, keep_copies: bool) -> DuplicateSearch:
    """Find and report the copies. Drop them unless `keep_copies` is true or the splits are published.

    Every rank must call this.
    """
    train = source.splits["train"]
    test_signatures = _all_ranks_compute_test_signatures(source.test_images) if train else {}
    signatures = {split: all_ranks_compute_signatures(items, split) for split, items in source.splits.items()}
    held_out = [*signatures["val"].items(), *test_signatures.items()]
    copies = processes.all_ranks_wait_for_main(lambda: _find_copies(signatures["train"], held_out))
    if not copies:
        return DuplicateSearch(source, signatures, {}, {})

    copy, original = next(iter(copies.items()))
    count_and_example = f"{len(copies):,}, such as {copy}, a copy of {original}"
    subject = "resized or re-encoded copies of validation or test images"
    if source.published_splits:
        processes.say(f"{subject} that stay in the published training split: {count_and_example}")
        return DuplicateSearch(source, signatures, {}, copies)
    if keep_copies:
        warn_for_all(
            f"{subject} in the finished training shards: {count_and_example}. The shards stay unchanged, because runs "
            "may depend on them; prepare into another --out to leave the copies out"
        )
        return DuplicateSearch(source, signatures, {}, copies)
    require(
        len(copies) < len(signatures["train"]),
        f"all training images are {subject}: {count_and_example}; give each split its own images",
    )
    processes.say(f"{subject} left out of training: {count_and_example}")
    splits = source.splits | {"train": [item for item in train if item.name not in copies]}
    return DuplicateSearch(replace(source, splits=splits), signatures, copies, {})


def _all_ranks_compute_test_signatures(items: Sequence[Item]) -> Signatures:
    """Also report the test images that cannot be decoded, because no later step reads them."""
    signatures = all_ranks_compute_signatures(items, "test")
    if unreadable := [item.name for item in items if item.name not in signatures]:
        message = (
            f"{len(unreadable):,} of the {len(items):,} held-out images that are not prepared cannot be decoded, such "
            f"as {unreadable[0]}, so their resized or re-encoded copies cannot be found"
        )
        require(len(unreadable) <= get_skip_limit(len(items)), f"{message}; repair or remove them")
        warn_for_all(message)
    return signatures


def all_ranks_compute_signatures(items: Sequence[Item], split: str) -> Signatures:
    def read_signature(item: Item) -> bytes | None:
        try:
            return compute_signature(item.read(), item.original_size).tobytes()
        except (UserError, OSError):
            return None

    def compute_block(block: Sequence[Item]) -> list[bytes | None]:
        return list(prefetch(read_signature, read_in_order(block), THREADS, ahead=4 * THREADS))

    # Blocks of consecutive images keep the reads from Parquet row groups and archives sequential.
    blocks = [items[start : start + BLOCK_SIZE] for start in range(0, len(items), BLOCK_SIZE)]
    own_blocks = processes.share(blocks)
    by_rank = processes.all_ranks_gather(
        lambda: [compute_block(block) for block in processes.progress(own_blocks, f"{split} signatures")]
    )
    signatures = {}
    for index, block in enumerate(blocks):
        position, rank = divmod(index, len(by_rank))
        results = zip(block, by_rank[rank][position], strict=True)
        signatures.update({item.name: signature for item, signature in results if signature})
    return signatures


def _find_copies(train: Signatures, held_out: list[tuple[str, bytes]]) -> dict[str, str]:
    """Map the name of each training image that matches a held-out image to the name of that image."""
    references = stack_signatures([signature for _, signature in held_out])
    matches = find_matches(stack_signatures(list(train.values())), references)
    return {name: held_out[index][0] for name, index in zip(train, matches.tolist(), strict=True) if index >= 0}


def stack_signatures(signatures: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(signatures), np.uint8).reshape(-1, SIGNATURE_BYTES)
