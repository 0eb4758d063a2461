"""Shows how a source was understood, before the slow part of its preparation."""

import re
from collections.abc import Sequence
from pathlib import Path

from icfg.datasets.sources import Item, Source
from icfg.datasets.sources.columns import CAPTION_FLAG
from icfg.runtime import processes
from icfg.runtime.errors import require, warn_for_all

SHOWN_CAPTIONS = 3
LETTER = re.compile(r"[^\W\d_]")
# The labels of KITTI and DOTA have letters: they name the class beside the numbers of its box.
CLASS_AND_BOX = re.compile(r"(?:\S+ )?(?:-?[\d.]+ ){4,}\S+(?: \d)?")


def announce(source: Source, out: Path) -> None:
    """Print the layout, the splits, some captions and what is passed over. Refuse captions that are not words."""
    train, val, report = source.splits["train"], source.splits["val"], source.report
    cut = f", cut by --limit {source.limit}" if source.limit else ""
    processes.say(f"layout: {report.layout}")
    processes.say(f"{len(train):,} training and {len(val):,} validation images{cut}; split: {report.split_origin}")
    for item in evenly_spaced(train if len(train) >= SHOWN_CAPTIONS else train + val, SHOWN_CAPTIONS):
        others = f" (and {len(item.captions) - 1:,} more)" if item.captions[1:] else ""
        processes.say(f"  {item.name}: {_quoted(item.captions[0])}{others}")
    if report.passed_over:
        processes.say(f"files passed over: {report.passed_over}")
    for note in report.notes:
        processes.say(note)
    if not train:
        warn_for_all(f"there are no training images, so {out} will serve only for scoring")
    for warning in report.warnings:
        warn_for_all(warning)
    _require_words(train + val)


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _require_words(items: list[Item]) -> None:
    """Refuse labels such as YOLO's boxes. They may lie beside real captions, so half of all suffices."""
    total, labels, example = 0, 0, ""
    for item in items:
        total += len(item.captions)
        for caption in item.captions:
            if not LETTER.search(caption) or CLASS_AND_BOX.fullmatch(caption):
                labels, example = labels + 1, example or f"{_quoted(caption)} for {item.name}"
    require(
        not labels or 2 * labels < total,
        f"{labels:,} of the {total:,} captions hold no letter, or only a class and numbers, such as {example}; give "
        f"captions in words, or name their column, suffix or folder with {CAPTION_FLAG}",
    )


def _quoted(caption: str) -> str:
    return f'"{caption}"' if len(caption) <= 160 else f'"{caption[:160]}…"'
