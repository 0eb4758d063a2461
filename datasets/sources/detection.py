"""Recognising which kind of source lies at a path."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

from icfg.datasets.sources import archives, coco, hub, members, metadata, parquet, sidecars, table_search
from icfg.datasets.sources.borders import confirm_borders
from icfg.datasets.sources.cards import Card
from icfg.datasets.sources.columns import USUAL_COLUMNS, Columns
from icfg.datasets.sources.files import Files, find_file, is_image, list_files, stored_name, suffix_of
from icfg.datasets.sources.items import Listed, Listing, Report, Skip, Source
from icfg.datasets.sources.keywords import Terms
from icfg.datasets.sources.split_lists import read_split_files
from icfg.datasets.sources.splits import divide
from icfg.datasets.sources.unrecognised import ACCEPTED, describe_kinds, refusal
from icfg.runtime.errors import UserError, require


def require_source(path: Path) -> None:
    require(path.exists() or hub.is_hub_name(path), f"{path} does not exist. {ACCEPTED}")


def open_source(
    path: Path,
    coco_splits: tuple[str, str] | None = None,
    limit: int | None = None,
    kind: str | None = None,
    columns: Columns = USUAL_COLUMNS,
    subset: str | None = None,
    split: Terms | None = None,
) -> Source:
    """List the captioned images at `path`, or the first `limit` of each split.

    `kind` names the layout to look for. By default it is recognised from the files. `subset` is one of those
    that the card of a data set declares. `split` is `data.split`.
    """
    require(limit is None or limit > 0, f"the limit must be at least 1, not {limit}")
    try:
        require_source(path)
        path = path.absolute() if path.exists() else hub.download(path, subset)
        annotations = coco.find_annotations(path) if kind in (None, "coco") else {}
        if annotations:
            for column in columns:
                require(not column.is_chosen, f"{column.flag} is set, but {path} is COCO, which has no columns")
            return coco.open_coco(path, annotations, coco_splits, limit)
        require(kind != "coco", f"{path} has no COCO annotations. {ACCEPTED}")
        require(not coco_splits, f"{coco.FLAG} is set, but {path} has no COCO annotations. {ACCEPTED}")
        report = Report()
        return divide(_list_images(path, kind, columns, subset, split, report), split, limit, path, report)
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror or error}") from None


def _list_images(
    path: Path, kind: str | None, columns: Columns, subset: str | None, split: Terms | None, report: Report
) -> Listing:
    """List the images of the first group of files that has a usable one."""
    loose, table = _loose_files(path, columns)
    loose = loose if table else Card(loose, subset).drop_other_subsets(loose)
    found = None
    for files in _groups_of_files(path, loose, kind, table):
        if table:
            listing: Listing | None = metadata.read(files, [table], columns, with_unlisted=False)
        else:
            listing = _read_layout(files, kind, columns, subset, path)
        if listing:
            found = listing, files
            if listing.get_usable_names():
                break
    else:
        archives.refuse_compressed_shards(loose, path if path.is_dir() else path.parent)
    if found is None:
        raise refusal(path, files, columns)
    listing, files = found
    report.layout = listing.layout
    confirm_borders(listing.images, report)
    files = loose | files if path.is_dir() else files
    if table:
        listed = {image.name for image in listing.images}
        listing.add_unlisted({name: file for name, file in files.items() if is_image(name) and name not in listed})
    if split != ():
        read_split_files(listing, files, Path(os.path.normpath(path.parent if table else path)), columns, split or ())
    if not table:
        listing.images.extend(_report_unread(listing, files, report))
    Card(files, subset).add_labels(listing)
    return listing


def _loose_files(path: Path, columns: Columns) -> tuple[Files, str | None]:
    """Return the files that a path stands for, and the table of captions if the path names one."""
    if path.is_dir():
        return list_files(path), None
    name = stored_name(path.name)
    alone: Files = {name: find_file(path)}
    beside: Files = dict.fromkeys(filter(is_image, os.listdir(path.parent)))  # noqa: PTH208
    if suffix_of(name) in (".tar", ".zip") or parquet.find(beside | alone, columns):
        return alone, None
    archives.refuse_compressed_shards(alone, path.parent)
    require(suffix_of(name) in table_search.POSSIBLE_SUFFIXES, f"{path} is not a source. {ACCEPTED}")
    return list_files(path.parent) | alone, name


def _groups_of_files(path: Path, loose: Files, kind: str | None, table: str | None) -> Iterator[Files]:
    """Yield the files in which to look, the likeliest first. A zip file often lies beside what it unpacked to."""
    shards, zips = ([name for name in loose if suffix_of(name) == suffix] for suffix in (".tar", ".zip"))
    if shards and not table and kind in (None, "img2dataset"):
        if kind is None:
            named = table_search.imagefolder_tables(loose) if any(map(is_image, loose)) else []
            _require_one_kind(path, caption_files=sidecars.find_txt(loose), metadata=named, img2dataset=shards)
        archives.refuse_compressed_shards(loose, path)
        inside = members.unpacked(loose, shards)
        yield inside
        yield loose | inside
    elif zips and not table and not path.is_dir():
        yield members.zip_as_folder(path)
    else:
        yield loose
        if packed := sorted([*shards, *zips]):
            yield loose | members.unpacked(loose, packed)


def _require_one_kind(path: Path, **marks: list[str]) -> None:
    """Refuse a folder in which several layouts are found. Each keyword is a `data.source`, and gives its files."""
    found = {kind: names[0] for kind, names in marks.items() if names}
    require(
        len(found) < 2,
        f"{path} mixes kinds of source, with {' and '.join(found.values())}; choose one with --data.source "
        + " or ".join(found),
    )


def _read_layout(files: Files, kind: str | None, columns: Columns, subset: str | None, path: Path) -> Listing | None:
    """Read the layout that the files show, or the one of `kind`. Returns None if there is none."""
    may_be_table, may_be_files = kind in (None, "metadata"), kind in (None, "caption_files", "img2dataset")
    # These two layouts are plain from names alone, so whatever else lies beside them is passed over.
    beside = sidecars.find_txt(files) if may_be_files else []
    named = table_search.imagefolder_tables(files) if may_be_table else []
    _require_one_kind(path, caption_files=beside, metadata=named)
    if named:
        return metadata.read(files, named, columns)
    texts = sidecars.read_texts(files, columns) if may_be_files else None
    if texts and beside:
        return texts

    shards = parquet.find(files, columns) if kind in (None, "parquet", "img2dataset") else []
    records = sidecars.read_records(files, columns) if may_be_files and not texts else None
    own = texts or (records if records and records.get_usable_names() else None)
    paired = texts or records
    taken = {*shards, *(paired.used if paired else ())}
    others = [name for name in files if name not in taken] if may_be_table else []
    tables = table_search.caption_tables(files, others, columns)
    _require_one_kind(path, caption_files=sorted(own.used) if own else [], metadata=tables, parquet=shards)
    if shards:
        declared = Card(files, subset).chosen_files(shards)
        require(declared, f"{path}: the `data_files` of README.md match no Parquet file, such as {shards[0]}")
        return parquet.read(files, declared, columns)
    return metadata.read(files, tables, columns) if tables else paired


def _report_unread(listing: Listing, files: Files, report: Report) -> list[Listed]:
    """Tell which files were passed over, and warn of those that may hold images. Returns the empty shards."""
    used = listing.used | {image.name for image in listing.images}
    folders = {str(folder) for parent in set(map(posixpath.dirname, used)) for folder in Path(parent, "_").parents}
    unused = {name: file for name, file in files.items() if name not in used and name not in folders}
    report.passed_over = describe_kinds(unused)
    if unread := [name for name in archives.unread_archives(files) if name in unused]:
        others = f" and {len(unread) - 5:,} more" if unread[5:] else ""
        report.warnings.append(
            f"these archives are not read, so no image in them is used: {', '.join(unread[:5])}{others}"
        )
    report.warnings += parquet.incomplete_series(sorted(listing.used))
    reads_shards = any(suffix_of(folder) == ".tar" for folder in folders)
    shards = [name for name in unused if reads_shards and suffix_of(name) == ".tar" and ".tar/" not in name.lower()]
    return [Listed(Skip(name, "the shard holds no images or captions")) for name in shards]
