"""Decides which caption files belong to which images, by their names alone.

One rule holds for a whole source. It gives each file the name that it would have beside its partners, and a field that
tells it from other files of that name. Then `NAME.txt` and `NAME.jpg.txt` belong to `NAME.jpg`.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

from icfg.datasets.sources.columns import CAPTION_FLAG, Column, Columns
from icfg.datasets.sources.companions import names_companions
from icfg.datasets.sources.files import base_stem, suffix_of
from icfg.datasets.sources.keywords import KEYWORDS, SPLIT_OF, find_mark, split_words
from icfg.runtime.errors import UserError

# These words name a kind of file, and not a class.
FILE_KIND = re.compile(r"(image|img|photo|pic(ture)?|jpe?g|png|cap(tion)?|te?xt|prompt|desc\w*|label|annot\w*|json)s?")
Rule = Callable[[str], tuple[str, str]]


def same_name(name: str) -> tuple[str, str]:
    """`a.b.txt` belongs to `a.b.jpg`. The field is the suffix."""
    return name, name.rpartition(".")[2]


def same_key(name: str) -> tuple[str, str]:
    """`a.output.txt` belongs to `a.input.jpg`. In a WebDataset, all that follows the first dot is the field."""
    folder, slash, base = name.rpartition("/")
    key, _, field = base.partition(".")
    return f"{folder}{slash}{key}.{field.rpartition('.')[2]}", field


def parallel_folders(images: Collection[str], texts: Collection[str]) -> Rule:
    """`text/birds/a.txt` belongs to `images/birds/a.jpg`. The field is the first folder that only one side has."""
    image_names = {posixpath.basename(name) for name in images}
    image_names |= {name.rpartition(".")[0] for name in image_names}
    texts = [name for name in texts if posixpath.basename(name).rpartition(".")[0] in image_names]
    image_folders, text_folders = ({tuple(name.split("/")[:-1]) for name in names} for names in (images, texts))
    sides = [{_meaning(part) for folder in folders for part in folder} for folders in (image_folders, text_folders)]
    shared = sides[0] & sides[1]
    splits = [side & {_meaning(split) for split in KEYWORDS} for side in sides]
    if all(splits):  # A training image never gets the captions in val/.
        shared |= splits[0] | splits[1]
    # A folder that both sides have is shared, and must be the same for an image and its captions.
    # The folders beside a shared one count too, even if the other side lacks them. So where both sides have `cats/`,
    # `dogs/1.jpg` does not get the captions in `birds/1.txt`.
    image_parents, text_parents = (
        {folder[:depth] for folder in folders for depth, part in enumerate(folder) if _meaning(part) in shared}
        for folders in (image_folders, text_folders)
    )

    @cache
    def place(folder: str) -> tuple[str, str]:
        parts = tuple(folder.split("/")) if folder else ()
        parents = image_parents if parts in image_folders else text_parents
        kept = [_meaning(part) for depth, part in enumerate(parts) if parts[:depth] in parents]
        return "".join(f"{part}/" for part in kept), next((part for part in parts if _meaning(part) not in kept), ".")

    def rule(name: str) -> tuple[str, str]:
        folder, base = posixpath.split(name)
        prefix, field = place(folder)
        return prefix + base, field

    return rule


def require_related(image: str, text: str) -> None:
    """Refuse a pair whose directories may be different classes, as with `cats/0.jpg` and `dogs/0.txt`."""
    directories = posixpath.dirname(image), posixpath.dirname(text)
    levels = [*zip(*(each.split("/") for each in directories), strict=False)] * (image.count("/") == text.count("/"))
    # Every class may have a 0.jpg, so for a numeric name each level of directories must agree.
    if not all(_are_related(*pair) for pair in (directories, *levels[0 if base_stem(image).isdigit() else -1 :])):
        raise UserError(f"{text} is in an unrelated directory; to pair them, use {CAPTION_FLAG} {suffix_of(text)[1:]}")


@lru_cache(maxsize=4096)
def _are_related(first: str, second: str) -> bool:
    """Return whether one name only adds words to the other, or they differ in a kind of file."""
    left, right = ({SPLIT_OF.get(word, word) for word in split_words(name)} for name in (first, second))
    return left <= right or right <= left or any(map(FILE_KIND.fullmatch, left ^ right))


def _meaning(folder: str) -> str:
    """`train_images` and `train_captions` mean the same."""
    mark = find_mark(folder)
    return f"({mark.split})" if mark else folder


@dataclass(frozen=True)
class Pairing:
    """The images of a source, with the files that belong to each."""

    rule: Rule
    partners: dict[str, list[str]]  # Every image is a key, even if no file belongs to it.

    def field(self, name: str) -> str:
        return self.rule(name)[1]

    def paired(self) -> set[str]:
        """Return the files that belong to an image."""
        return {name for names in self.partners.values() for name in names}


def pair(images: Iterable[str], texts: Iterable[str], rule: Rule) -> Pairing:
    by_stem = defaultdict(list)
    for text in texts:
        by_stem[rule(text)[0].rpartition(".")[0]].append(text)
    partners = {}
    for image in images:
        name = rule(image)[0]
        partners[image] = by_stem.get(name.rpartition(".")[0], []) + by_stem.get(name, [])
    return Pairing(rule, partners)


def best_pairing(images: Collection[str], texts: Collection[str], columns: Columns) -> Pairing:
    """Pair by the same name, unless another rule finds an image for more than twice as many of the texts."""

    def attempt(rule: Rule) -> Pairing:
        pairing = pair(_chosen(images, columns.image, rule), _chosen(texts, columns.caption, rule), rule)
        return pairing if rule is same_name else _without_masks(pairing)

    best = attempt(same_name)
    count = len(best.paired())
    if 2 * count < len(texts):
        for rule in (same_key, parallel_folders(images, texts)):
            other = attempt(rule)
            if len(other.paired()) > 2 * count:
                best, count = other, len(other.paired())
    return best


def _without_masks(pairing: Pairing) -> Pairing:
    """Leave out the images in a field or folder such as `masks`, where their caption files belong to others too."""
    suspects = {image for image in pairing.partners if names_companions(pairing.field(image))}
    owned = {name for image, names in pairing.partners.items() if image not in suspects for name in names}
    masks = {image for image in suspects if owned.intersection(pairing.partners[image])}
    return Pairing(pairing.rule, {image: names for image, names in pairing.partners.items() if image not in masks})


def _chosen(names: Collection[str], column: Column, rule: Rule) -> list[str]:
    """Keep the files whose field or suffix the user chose. A field may be named without its suffix."""
    if not column.is_chosen:
        return list(names)

    def labels(name: str) -> tuple[str, ...]:
        field = rule(name)[1]
        return field, field.rpartition(".")[0], name.rpartition(".")[2]

    return [name for name in names if any(map(column.accepts, labels(name)))]
