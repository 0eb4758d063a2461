"""Tells masks, depth maps and other companions of captioned images from images that merely lack a caption."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator

WORDS = re.compile(
    r"(?<![a-z])(mask(label)?|matte|alpha|seg|seg(mentation|mim)|sketch|trimap|depth|normal|canny|edge|pose|cond|conditioning"
    r"|control|label|annotation|thumb|thumbnail|preview)(map)?s?(?![a-z])",
    re.IGNORECASE,
)
MAPS = re.compile("mask|seg|depth", re.IGNORECASE)  # In a folder with such a word, the files may have any names.
RECURRENCE = 10  # Any affix marks companions if it occurs on more images than this, or on half of the captioned ones.


def names_companions(name: str) -> bool:
    return WORDS.search(name) is not None


def find_companions(others: Collection[str], captioned: Collection[str]) -> set[str]:
    """Return the files among `others` that belong to a captioned image.

    Such a file has that image's name with an affix, as `1-mask.png` has, or has it in a folder such as `masks/`.
    """
    if not others:
        return set()
    stems = {name.rpartition(".")[0] for name in captioned}
    base_stems = {posixpath.basename(stem) for stem in stems}
    captioned_folders = {posixpath.dirname(name) for name in captioned}
    captioned_parts = {part for folder in captioned_folders for part in folder.split("/")}
    companions, affixes = set(), {}
    for name in others:
        folder, stem = posixpath.split(name.rpartition(".")[0])
        words = [part for part in folder.split("/") if part not in captioned_parts and names_companions(part)]
        is_namesake = words and (stem in base_stems or any(rest in base_stems for rest, _ in _cuts(stem)))
        if is_namesake or any(map(MAPS.search, words)):
            companions.add(name)
        elif folder in captioned_folders:
            affixes[name] = {affix for rest, affix in _cuts(stem) if posixpath.join(folder, rest) in stems}
        else:
            affixes[name] = {affix for rest, affix in _cuts(stem) if rest in base_stems and names_companions(affix)}
    counts = Counter(affix for found in affixes.values() for affix in found)
    enough = max(2, min(RECURRENCE + 1, len(stems) / 2))
    # Numbers tell further photos apart, as in `cat_2.jpg` and `cat (2).jpg`.
    marking = {affix for affix, count in counts.items() if count >= enough and re.search("[a-zA-Z]", affix)}
    marking |= set(filter(names_companions, counts))
    return companions | {name for name, found in affixes.items() if found & marking}


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Yield each way to take a suffix or a prefix off `stem`, as the rest and the affix."""
    for separator in re.finditer(r"[-_. ]", stem[:255]):
        head, tail = stem[: separator.start()], stem[separator.end() :]
        yield head, tail
        yield tail, head
