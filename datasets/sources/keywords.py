"""Finds the split that a name refers to. The keywords include those of Hugging Face's `datasets`."""

import re
from functools import lru_cache
from typing import NamedTuple

FLAG = "--data.split"
KEYWORDS = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev"),
    "test": ("test", "testing", "tst", "eval", "evaluation", "holdout", "heldout", "unseen"),
}
Terms = tuple[tuple[str, str], ...]  # The (split, selector) pairs of `data.split`. `none` has no pair.
SPLIT_OF = {keyword: split for split, keywords in KEYWORDS.items() for keyword in keywords}
KEYWORD = re.compile("|".join(sorted(SPLIT_OF, key=len, reverse=True)).replace("ldout", "ld[-_ ]?out"))
SPLIT_WORD = re.compile("k?folds?|(data(set)?)?splits?|partitions?")
# Words that say nothing about the subject of the images.
FILLER = (
    "(?:dataset|data|image|img|photo|pic|split|list|file|name|idx|id|caption|text|txt|csv|jsonl?|jpe?g|png)(?:s(?!et))?"
    "|sets?|classes|is|for"
)
COMPOUND_PART = re.compile(f"{KEYWORD.pattern}|{FILLER}")


class Mark(NamedTuple):
    """A name that contains the keyword of a split, such as "val2014"."""

    split: str  # This is a key of KEYWORDS, or several keys joined by " and ".
    subject: str  # These are the other words: "tube" in "test tube", and none in "test2017" or "TestImages".


def split_words(name: str) -> list[str]:
    """Split `name` at non-letters, at camelCase boundaries, and within compounds such as "trainset"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    words = []
    for word in re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", spaced)):
        parts = COMPOUND_PART.findall(word)
        words += parts if "".join(parts) == word else [word]
    return words


@lru_cache(maxsize=4096)
def find_mark(name: str) -> Mark | None:
    """Look for split keywords in a name or a cell. In a path, prefer `val` to `train`, which may be a class."""
    if "/" in name:
        marks = filter(None, map(find_mark, name.split("/")))
        return max(
            marks,
            key=lambda x: (x.split in KEYWORDS, not x.subject, not x.subject and x.split != "train"),
            default=None,
        )
    words = split_words(name) if KEYWORD.search(name.lower()) else []
    splits = {SPLIT_OF[word] for word in words if word in SPLIT_OF}
    if not splits:
        return None
    subject = " ".join(word for word in words if word[1:] and not COMPOUND_PART.fullmatch(word))
    if name.lower().endswith((".tar", ".zip", ".parquet")):
        subject = ""  # The other words in a shard's name are the name of its dataset.
    return Mark(" and ".join(split for split in KEYWORDS if split in splits), subject)


def has_split_word(name: str) -> bool:
    return any(map(SPLIT_WORD.fullmatch, split_words(name)))


def split_of(name: str) -> str | None:
    """Return the split that a file is named for, as train.csv and Flickr_8k.testImages.txt are."""
    mark = find_mark(name.rpartition("/")[2])
    return mark.split if mark else None
