"""Gives each image a split, from `data.split` or from the evidence in the source.

Evidence is applied if it names a split for every image. If it may hold out a training image, the source is refused.
"""

import re
from collections import defaultdict
from fnmatch import translate

from icfg.datasets.sources.columns import list_titles
from icfg.datasets.sources.items import LISTS, Listing, Report
from icfg.datasets.sources.keywords import FLAG, KEYWORD, Terms, find_mark, has_split_word, split_of
from icfg.runtime.errors import UserError, require

PRECEDENCE = ("train", "test", "val")  # An image in several splits gets the last.
MANY_CLASSES = 10  # Among more values than this, `val_kilmer` is a class.
CLASS_TITLE = re.compile("(?i)label|class|categor|tag|title|artist|model")  # In such a column, it always is.
SPLIT_VALUE = re.compile(r"(?i)^((training|tests|te|query)$|train\W.*\d-of-\d|k?fold[\W_]?\d+$)")  # Not classes.
Splits = dict[str, str]  # By image name.


class Evidence:
    """Image names by their value in the column `title`, or in a part of their paths."""

    def __init__(self, origin: str, images: dict[str, list[str]], title: str = "") -> None:
        self.origin, self.images, self.title = origin, images, title
        self.is_explicit = title == LISTS or has_split_word(title)
        words = {value: match[0] for value in images if (match := KEYWORD.search(value.lower()))}
        if title.lower() in ("set", "subset"):
            self.is_explicit = any(re.fullmatch(r"\d", v) or split_of(v) in ("val", "test") for v in images)
        elif title.lower() in ("usage", "purpose", "phase", "stage", "role"):
            self.is_explicit = any(map(split_of, words)) and len(images) <= MANY_CLASSES
        if title and not self.is_explicit:  # Sentences, URLs and valid/invalid are not splits.
            words = {v: w for v, w in words.items() if not (re.search(" .* |://", v) or "invalid" in images)}
        marks = {value: mark for value in words if (mark := find_mark(value))}
        self.values = {split: [v for v in marks if marks[v].split == split] for split in PRECEDENCE}
        self.splits = {name: split for split in PRECEDENCE for name in self.select(self.values[split])}

        # Opaque evidence has a title such as `fold` or `is_train`, and values that name no split.
        is_flag = (mark := find_mark(title)) and len(images) <= (2 if mark.subject else 3)
        is_split_like = origin != "image names" and len(images) <= MANY_CLASSES and any(map(SPLIT_VALUE.match, images))
        has_unknown = sum(map(len, self.values.values())) < len(images)
        self.is_opaque = title != LISTS and has_unknown and (self.is_explicit or bool(is_flag) or is_split_like)

        # A held-out value is like `val2017`, `birdtest` beside `birdtrain`, or `bird_test` beside `bird`.
        stems = {value: re.sub(rf"{KEYWORD.pattern}|[\W\d_]", "", value.lower()) for value in images if words}
        pairs = {(stem, split_of(words.get(value, ""))) for value, stem in stems.items()}
        self.held_out = []
        for value, word in words.items():
            is_held_out = split_of(word) != "train" and (stems[value], "train") in pairs
            if mark := marks.get(value):
                has_classes = len(images) > MANY_CLASSES or CLASS_TITLE.search(title)
                is_class = mark.subject and (has_classes or mark.subject == "tube" or word == "dev" or " " in value)
                is_held_out |= self.is_explicit or not is_class or (stems[value], None) in pairs
            if is_held_out and not (mark and "train" in mark.split):
                self.held_out.append(value)

    def select(self, values: list[str]) -> set[str]:
        return {name for value in values for name in self.images[value]}

    def describe(self) -> str:
        return f"{self.origin} ({list_titles(v for s in ('train', 'val', 'test') for v in self.values[s][:1])})"

    def create_error(self, problem: str) -> UserError:
        selector = "FILE" if self.title == LISTS else f"{self.title}:VALUE" if self.title else "PATTERN"
        return UserError(
            f"{self.origin} ({list_titles(dict.fromkeys([*self.held_out, *self.images]))}) may declare a split, but "
            f"{problem}. State the splits, as in {FLAG} 'val={selector},test={selector}' (add train=* to train on all "
            f"other images; see docs/splits.md), or ignore every declared split with {FLAG} none"
        )


def assign_splits(listing: Listing, terms: Terms | None, report: Report) -> tuple[Splits, str]:
    """Return the splits, and their origin in words. An image without a split is for training."""
    stated = f"{FLAG} {','.join(map('='.join, terms or ())) or 'none'}"
    if terms == ():
        return {}, stated
    names, usable = {image.name for image in listing.images}, listing.get_usable_names()
    columns = [
        Evidence("the lists or tables" if title == LISTS else f"the column {title}", images, title)
        for title, images in listing.labels.items()
    ]
    *levels, paths, file_names = _group_by_path(listing)
    if terms:
        splits, origin = _select_stated(terms, columns, names), stated
        if "train" in dict(terms):
            missing = min(usable - splits.keys(), default=None)
            require(not missing, f"{FLAG} gives no split to {missing}; add a term for it, or test=* or train=*")
            if unmatched := splits.keys() - names:
                report.notes.append(f"entries that match no single image: {len(unmatched):,}, such as {min(unmatched)}")
            return splits, origin
    else:
        splits, origin = _infer_splits(columns, [*levels, paths], file_names, usable, report)

    train = {name for name in usable if splits.get(name, "train") == "train"}
    declared = {name for column in columns if column.is_explicit and column.held_out for name in column.splits}
    for evidence in (*columns, *levels, file_names):
        is_stated = any(selector.startswith(f"{evidence.title}:") for _, selector in terms or ())
        held_out = evidence.select(evidence.held_out)
        if unmatched := (held_out | (evidence.select([*evidence.images]) & splits.keys() if terms else set())) - names:
            raise evidence.create_error(f"no single image matches {min(unmatched)} ({len(unmatched):,} such entries)")
        splits |= {name: "test" for name in held_out - usable if splits.get(name, "train") == "train"}
        suspects = held_out & train
        if evidence is file_names:  # A column overrides COCO_val2014_1.jpg, and one test.jpg is not a split.
            suspects -= declared if len(suspects) > 1 or "*" in "".join(evidence.values["train"]) else suspects
        elif evidence.title and not evidence.is_explicit and len(evidence.images) > MANY_CLASSES:
            suspects = suspects if len(suspects) > 1 + len(usable) // 100 else set()  # Such as the user name dev123.
        # A value that all these images share, such as the directory val2017/ above lists, does not divide them.
        pool = usable if suspects and evidence is not file_names else train
        if suspects or (evidence.is_opaque and not is_stated):
            varies = any(0 < len(pool.intersection(images)) < len(pool) for images in evidence.images.values())
            if varies or evidence.title == LISTS:
                problem = f"{min(suspects)} would be trained on" if suspects else "its values are not split keywords"
                raise evidence.create_error(problem)
    applied = set(splits.values()) - {"train"}
    for name in listing.unparsed:
        split = mark.split if (mark := find_mark(name)) else None
        if split != "train" and (not applied or split in {"val", "test"} - applied):
            raise Evidence("the file", {name: []}, LISTS).create_error("is not a list of images")
    return splits, origin


def _group_by_path(listing: Listing) -> list[Evidence]:
    """Return the evidence of the directories at each depth, of whole directory paths, and of file names."""
    paths, stems = defaultdict(list), defaultdict(list)
    for image in listing.images:
        directory, _, file_name = image.name.rpartition("/")
        paths[directory].append(image.name)
        stems[re.sub(r"\d+", "*", file_name.rpartition(".")[0]) if image.file else ""].append(image.name)
    levels: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for directory, names in paths.items():
        for depth, part in enumerate(directory.split("/")):
            levels[depth][part] += names
    return [*(Evidence("folder or shard names", x) for x in (*levels.values(), paths)), Evidence("image names", stems)]


def _infer_splits(
    columns: list[Evidence], directories: list[Evidence], file_names: Evidence, usable: set[str], report: Report
) -> tuple[Splits, str]:
    """Apply lists and explicit columns, and complete them from the directories. Without them, apply other evidence."""
    explicit = [column for column in columns if column.is_explicit and column.splits and not column.is_opaque]
    members = {split: set().union(*(each.select(each.values[split]) for each in explicit)) for split in PRECEDENCE}
    declared = {name: split for split in PRECEDENCE for name in members[split]}
    is_uniform = len({declared.get(name) for name in usable}) <= 1

    # Each candidate may divide the remaining training images, as training/val/ does beside testing/.
    splits: Splits = {}
    origins = []
    for evidence in [*directories, *([*columns, file_names] if is_uniform else [])]:
        inner = {name: split for name, split in evidence.splits.items() if splits.get(name, "train") == "train"}
        may_be_class = (evidence.title or evidence is directories[-1]) and "val" in splits.values()
        divides = len({*inner.values()}) > 1 and all(n in inner or splits.get(n, "train") != "train" for n in usable)
        if divides and not (may_be_class or evidence.is_opaque):
            splits |= inner
            origins.append(evidence.describe())
    if splits and is_uniform:
        return splits, " and ".join(origins)

    splits, origin = splits | declared, " and ".join(column.describe() for column in explicit)
    if repeated := usable & members["train"] & (members["val"] | members["test"]):
        report.notes.append(f"listed in several splits, so not trained on: {len(repeated):,}, such as {min(repeated)}")
    for column in explicit:  # Beside a held-out list, the images in no list are for training.
        if column.title == LISTS and column.values["train"][1:] and 2 * len(repeated) > len(members["train"]):
            raise column.create_error("they put most images in several splits, as the folds of a cross-validation do")
        if not (is_uniform or (column.title == LISTS and column.held_out)) and (missing := usable - splits.keys()):
            raise column.create_error(f"gives no split to {min(missing)}")
    for level in directories[:-1] if is_uniform else ():
        if level.select([v for v in level.held_out if (m := find_mark(v)) and not m.subject]) >= usable:
            splits, origin = dict.fromkeys(usable, "val") | splits, level.describe()
    if {splits.get(name) for name in usable} in ({"val"}, {"test"}):
        report.notes.append(f"every image is held out by {origin}; to train on them, use {FLAG} none")
        splits |= dict.fromkeys(usable, "val")
    return splits, origin


def _select_stated(terms: Terms, columns: list[Evidence], names: set[str]) -> Splits:
    splits: Splits = {}
    for split, selector in sorted(terms, key=lambda term: (term[1] == "*", PRECEDENCE.index(term[0]))):
        pattern = re.compile(translate(f"{'' if selector[0] == '/' else '*/'}{selector.rstrip('/')}/*"))
        selected = names - splits.keys() if selector == "*" else {name for name in names if pattern.match(f"/{name}/")}
        for column in columns:
            value = selector if column.title == LISTS else f"/{selector}".removeprefix(f"/{column.title}:")
            selected.update(column.images.get(value, ()))
        titles = list_titles(column.title for column in columns if column.title != LISTS)
        require(selected & names, f"{FLAG}: {selector!r} matches no path, list or COLUMN:VALUE (columns: {titles})")
        splits |= dict.fromkeys(selected, split)
    return splits
