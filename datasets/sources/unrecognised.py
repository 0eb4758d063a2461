"""Says what a folder holds, for the files that are passed over and for a folder in which no captions are found."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from icfg.datasets.sources import archives, metadata, table_search
from icfg.datasets.sources.columns import CAPTION_FLAG, IMAGE_FLAG, Columns
from icfg.datasets.sources.files import Files, is_image, suffix_of
from icfg.runtime.errors import UserError

MAX_KINDS = 8
READ_ARCHIVES = (".zip", ".parquet")
ACCEPTED = (
    "A source is COCO, images with caption files or with a table of captions, WebDataset shards, or Parquet files "
    "that hold images; docs/sources.md shows each"
)
# The way in for layouts that are not read. The keys are patterns for the name of a file that gives the layout away.
REMEDIES = {
    r"(^|/)(empty_context|\d+_\d+)\.npy$": (
        "belongs to U-ViT's extracted .npy features, which lack the images and captions that CLIP's similarity needs; "
        "give the folder of COCO itself"
    ),
    r"\.arrow$": "is in the Arrow format of `save_to_disk`; write each split with `to_parquet('train.parquet')`",
    r"\.index\.npy$": "belongs to data that is prepared already; train on it with --data.path",
    r"\.(heic|heif|jxl|jp2|svg|psd|exr|dng|cr[23]|nef|arw|p[bgp]m)$": (
        "is in an image format that is not supported; convert the images to JPEG or PNG"
    ),
    r"\.(xlsx?|ods)$": "is a spreadsheet; if it holds the captions, save it as CSV in UTF-8",
}


def describe_kinds(names: Iterable[str]) -> str:
    """Count files by their suffix, as in "12 .png (1-mask.png, …), README.md"."""
    by_suffix = defaultdict(list)
    for name in names:
        by_suffix[suffix_of(name)].append(name)
    kinds = sorted(by_suffix.items(), key=lambda kind: -len(kind[1]))
    described = [
        f"{len(found):,} {kind or 'other'} ({found[0]}, …)" if found[1:] else found[0] for kind, found in kinds
    ]
    return ", ".join(described[:MAX_KINDS]) + (f" and {len(kinds) - MAX_KINDS} more kinds" if kinds[MAX_KINDS:] else "")


def refusal(path: Path, files: Files, columns: Columns) -> UserError:
    """Return the error for a source without captioned images. It names what is there, and the way in."""
    if not files:
        return UserError(f"{path} is empty. {ACCEPTED}")
    opened = {name[: match.end() - 1] for name in files if (match := re.search(r"\.(tar|zip)/", name, re.IGNORECASE))}
    kinds = describe_kinds(name for name in files if name not in opened)
    return UserError(f"{path} holds no captioned images. It has {kinds}. {_cause(files, columns)}")


def _cause(files: Files, columns: Columns) -> str:
    for pattern, remedy in REMEDIES.items():
        if name := next((name for name in files if re.search(pattern, name.lower())), None):
            return f"{name} {remedy}"
    if unread := [name for name in archives.unread_archives(files) if suffix_of(name) not in READ_ARCHIVES]:
        return f"{unread[0]} is an archive of a kind that is not read; unpack it"
    tables = table_search.possible_tables(files)
    if tables and suffix_of(tables[0]) != ".txt":
        try:
            metadata.read(files, tables[:1], columns)
        except UserError as error:
            return str(error)
    if chosen := [column for column in columns if column.is_chosen]:
        return f"No image and caption go together with {' and '.join(f'{c.flag} {c.usual[0]}' for c in chosen)}"
    if any(map(is_image, files)) and tables:
        return (
            "No text file is named like an image, as NAME.txt is like NAME.jpg. If one is a table, give it a header "
            f"row with file_name and text, or name its columns with {IMAGE_FLAG} and {CAPTION_FLAG}"
        )
    return f"If images or captions have other suffixes, name them with {IMAGE_FLAG} and {CAPTION_FLAG}. {ACCEPTED}"
