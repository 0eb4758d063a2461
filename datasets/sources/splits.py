"""Divides the listed images into a training split and a validation split that share no image."""

import hashlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from pathlib import Path

from icfg.datasets.sources.copies import find_copies, identify
from icfg.datasets.sources.files import InMemory, Stored, find_file
from icfg.datasets.sources.items import Entry, Item, Labels, Listed, Listing, Report, Skip, Source, examine
from icfg.datasets.sources.keywords import Terms
from icfg.datasets.sources.layout import assign_splits
from icfg.datasets.sources.registry import CaptionedImage
from icfg.runtime.errors import require

SEED = b"icfg-0"  # Changing this seed changes every held-out split.
MAX_HELD_OUT = 10_000


def source_of(images: Iterable[CaptionedImage], origin: Path, limit: int | None, terms: Terms | None) -> Source:
    """Check each image's size and captions, and divide the images into splits. `origin` is named in errors."""
    listed: dict[str, Listed] = {}
    labels = Labels()
    for name, captions, image, split in images:
        require(name not in listed, f"{origin} lists two images named {name}")
        require(isinstance(image, bytes | str | Path), f"{origin} must give {name} as a Path, or as a file's bytes")
        file = InMemory(image) if isinstance(image, bytes) else find_file(image)
        entry = examine(name, [captions] if isinstance(captions, str) else captions, file)
        listed[name] = Listed(entry, file)
        labels.add(name, [("split", split)])
    return divide(Listing(list(listed.values()), "", set(), labels), terms, limit, origin, Report())


def divide(listing: Listing, terms: Terms | None, limit: int | None, path: Path, report: Report) -> Source:
    """Return a source with at most `limit` training and validation images, each sorted by name.

    Without a validation split, a seeded choice holds out the validation images.
    """
    splits, origin = assign_splits(listing, terms, report)
    by_split: dict[str, list[Listed]] = {"train": [], "val": [], "test": []}
    for image in listing.images:
        split = splits.get(image.name, "train")
        if image.name not in listing.unlisted:
            by_split[split].append(image)
        elif split != "train":
            by_split["test"].append(image)

    train = _merge_repeats(by_split["train"])
    val = _merge_repeats(by_split["val"])
    if merged_count := len(by_split["train"]) + len(by_split["val"]) - len(train) - len(val):
        report.notes.append(f"repeats merged into their first copy, which keeps all the captions: {merged_count:,}")
    if test_files := _names_by_file(by_split["test"]):
        report.notes.append(f"test images left out: {len(test_files):,}, such as {min(test_files.values())}")
    train = _without_copies(train, test_files | _names_by_file(_usable(val)), path, report)

    count = len(_usable(train + val))
    skips = [image.entry for image in train + val if isinstance(image.entry, Skip)]
    require(count > 1, f"{path} needs at least two usable images, and has {count}{_describe_skips(skips)}")
    if val:
        report.split_origin = origin
    else:
        train, val = _hold_out(train, path, report)
        pool = f"the training images, which are known by {origin}" if origin else "all images"
        report.split_origin = f"a seeded choice from {pool}"
        report.held_out_by_seed = True
    source = collect(_sorted_entries(train), _sorted_entries(val), limit, path, report)
    beyond_limit = [entry for entry in _sorted_entries(val) if isinstance(entry, Item)][len(source.splits["val"]) :]
    test_images = [Item(name, (), file.size, file) for file, name in test_files.items()]
    return replace(source, test_images=test_images + beyond_limit)


def collect(train: Iterable[Entry], val: Iterable[Entry], limit: int | None, path: Path, report: Report) -> Source:
    """Build a source from the entries of both splits, with at most `limit` items in each."""
    splits: dict[str, list[Item]] = {}
    skipped: dict[str, dict[str, str]] = {}  # By split, the reason for each name.
    truncated = False
    for split, entries in (("train", iter(train)), ("val", iter(val))):
        items, skips = [], []
        for entry in entries:
            if isinstance(entry, Skip):
                skips.append(entry)
                continue
            items.append(entry)
            if len(items) == limit:
                break
        is_absent = split == "train" and not skips  # A source may consist of validation images alone.
        require(items or is_absent, f"{path} has no usable image for the {split} split{_describe_skips(skips)}")
        splits[split] = items
        skipped[split] = {skip.name: skip.reason for skip in skips}
        # The iterator now holds the entries beyond the limit. Missing files count as left out too, because a user may
        # prepare a trial before the other images are downloaded.
        truncated = truncated or any(isinstance(entry, Item) or entry.is_missing for entry in entries)
    applied_limit = limit if truncated else None
    return Source(splits, skipped["train"] | skipped["val"], report, applied_limit, frozenset(skipped["train"]))


def _merge_repeats(listed: list[Listed]) -> list[Listed]:
    """Merge the repeats of an image into its first copy, because img2dataset stores an image once per caption."""
    counts = Counter(image.repeat_key for image in _usable(listed) if image.repeat_key)
    hashes = identify(_names_by_file(image for image in _usable(listed) if counts[image.repeat_key or ""] > 1))
    groups = _group_by(listed, lambda image: (image.repeat_key, hashes.get(image.file, image.name)))
    return [_merge_captions(group) for group in groups]


def _without_copies(train: list[Listed], held_out: dict[Stored, str], path: Path, report: Report) -> list[Listed]:
    """Return the training images that are not copies of validation or test images."""
    files = _names_by_file(_usable(train))
    if copies := find_copies(files, held_out):
        copy, original = next(iter(copies.items()))
        example = f"such as {files[copy]}, a copy of {held_out[original]}"
        require(
            len(copies) < len(files),
            f"every training image in {path} is also a validation or test image, {example}; give each split its own "
            "images, or keep only the training split",
        )
        report.notes.append(f"copies of validation or test images left out of training: {len(copies):,}, {example}")
    return [image for image in train if image.file not in copies]


def _hold_out(listed: list[Listed], path: Path, report: Report) -> tuple[list[Listed], list[Listed]]:
    """Choose validation images by name, and return the training images and the validation images.

    If that choice would separate an image from its copy, choose again and count each group of copies as one image.
    """
    usable = _usable(listed)
    val = _choose_validation(usable)
    held_out_names = {image.name for image in val}
    train_files = _names_by_file(image for image in usable if image.name not in held_out_names)
    if find_copies(train_files, _names_by_file(val)):
        hashes = identify(_names_by_file(usable))
        groups = _group_by(sorted(usable, key=_seeded_rank), lambda image: hashes.get(image.file, image.name))
        require(len(groups) > 1, f"{path} needs at least two different images, but all are copies of {val[0].name}")
        group_of = {group[0].name: group for group in groups}
        chosen = [group_of[image.name] for image in _choose_validation([group[0] for group in groups])]
        val = [_merge_captions(group) for group in chosen]
        held_out_names = {image.name for group in chosen for image in group}
        if example := next((group for group in chosen if len(group) > 1), None):
            report.notes.append(
                f"copies merged into held-out images and left out of training: {len(held_out_names) - len(val):,}, "
                f"such as {example[1].name}, a copy of {example[0].name}"
            )
    return [image for image in listed if image.name not in held_out_names], val


def _group_by(images: list[Listed], get_key: Callable[[Listed], Hashable]) -> list[list[Listed]]:
    groups = defaultdict(list)
    for image in images:
        groups[get_key(image)].append(image)
    return list(groups.values())


def _choose_validation(images: list[Listed]) -> list[Listed]:
    """Choose the 5% of the images that have the lowest seeded rank, up to MAX_HELD_OUT."""
    minimum = 2 if len(images) >= 4 else 1
    count = min(max(len(images) // 20, minimum), MAX_HELD_OUT)
    return heapq.nsmallest(count, images, key=_seeded_rank)


def _seeded_rank(image: Listed) -> bytes:
    return hashlib.sha256(SEED + image.name.encode()).digest()


def _merge_captions(copies: list[Listed]) -> Listed:
    """Return the first copy, with the captions of all copies."""
    first = copies[0]
    if len(copies) == 1 or isinstance(first.entry, Skip):
        return first
    captions = (caption for copy in copies if isinstance(copy.entry, Item) for caption in copy.entry.captions)
    return replace(first, entry=replace(first.entry, captions=tuple(captions)))


def _usable(listed: list[Listed]) -> list[Listed]:
    return [image for image in listed if isinstance(image.entry, Item)]


def _names_by_file(listed: Iterable[Listed]) -> dict[Stored, str]:
    return {image.file: image.name for image in listed if image.file}


def _sorted_entries(listed: list[Listed]) -> list[Entry]:
    return sorted((image.entry for image in listed), key=lambda entry: entry.name)


def _describe_skips(skips: list[Skip]) -> str:
    return f" ({len(skips):,} skipped, such as {skips[0].name}: {skips[0].reason})" if skips else ""
