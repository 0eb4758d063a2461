"""Finds the images that img2dataset padded to a square with white borders, as it does by default.

Its records do not say so: `--resize_mode center_crop` and `fixed` write the same sizes. So the pixels decide.
"""

import posixpath
from collections import defaultdict
from dataclasses import replace
from typing import Any

from icfg.datasets.sources.items import Item, Listed, Report
from icfg.runtime.errors import UserError

PROBES = 16  # This many images of each shard are decoded.
SIZE_TITLES = ("width", "height", "original_width", "original_height")


def original_size(record: dict[str, Any]) -> tuple[int, int] | None:
    """Return the width and the height that an image had, if its record shows that it was made square."""
    try:
        width, height, *old = (int(float(record[title])) for title in SIZE_TITLES)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    is_padded = min(old) > 0 and width == height and round(width * (min(old) / max(old))) < width
    return (old[0], old[1]) if is_padded else None


def confirm_borders(listed: list[Listed], report: Report) -> None:
    """Clear `original_size` in each shard or folder where most images have no white borders.

    One image alone would not do: a centre crop of a product on white looks padded.
    """
    shards: dict[str, dict[int, Item]] = defaultdict(dict)
    for index, image in enumerate(listed):
        if isinstance(image.entry, Item) and image.entry.original_size:
            shards[posixpath.dirname(image.name)][index] = image.entry
    padded = 0
    for items in shards.values():
        if _are_padded(list(items.values())[:PROBES]):
            padded += len(items)
        else:
            for index, item in items.items():
                listed[index] = replace(listed[index], entry=replace(item, original_size=None))
    if padded:
        report.notes.append(f"images whose white borders from img2dataset are cropped: {padded:,}")


def _are_padded(items: list[Item]) -> bool:
    from icfg.datasets.images import decode_image, remove_borders

    votes = []
    for item in items:
        try:
            image = decode_image(item.read())
        except (UserError, OSError):
            continue  # Preparation will report and skip it.
        votes.append(remove_borders(image, item.original_size).size != image.size)
    return any(votes) and 2 * sum(votes) >= len(votes)
