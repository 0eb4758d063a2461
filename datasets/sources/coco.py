"""Reads COCO captions from the official zip files, or from the folders that they unpack to."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from icfg.datasets.sources.files import Stored, Zip, find_file, listed_name, parse_json, read_text
from icfg.datasets.sources.items import Entry, Report, Skip, Source, examine
from icfg.datasets.sources.splits import collect
from icfg.runtime.errors import UserError, require

FLAG = "--data.coco_splits"
CAPTIONS = re.compile(r"annotations/captions_(\w+)\.json")

Index = dict[int, tuple[str | None, list[str]]]  # The file name and the captions, by image id.


def find_annotations(root: Path) -> dict[str, Stored | None]:
    """Find the caption file of each split, such as "train2014". The result is empty if `root` is not COCO."""
    found: dict[str, Stored | None] = {}
    for folder in (root, *sorted(root.glob("annotations_trainval*/"))):
        for path in folder.glob("annotations/captions_*.json"):
            found.setdefault(path.stem.removeprefix("captions_"), find_file(path))
    for path in sorted(root.glob("annotations_trainval*.zip")):
        year = path.stem.removeprefix("annotations_trainval")
        if not {f"train{year}", f"val{year}"} <= found.keys():
            archive = Zip(path)
            for name in archive.file.namelist():
                if match := CAPTIONS.fullmatch(name):
                    found.setdefault(match[1], archive.find(name))
    return found


def open_coco(
    root: Path, annotations: dict[str, Stored | None], chosen: tuple[str, str] | None, limit: int | None
) -> Source:
    """List COCO's published splits in order of image id. With a limit, stop looking for files once it is reached."""
    splits = chosen or _default_splits(root, annotations)
    train_split, val_split = splits
    # A mistyped name must not pass for a training split that was not downloaded.
    lacks_training = (chosen is None or train_split in annotations) and not any(_image_places(root, train_split))
    for split in [val_split] if lacks_training else splits:
        require(
            split in annotations,
            f"{root} lacks annotations/captions_{split}.json; it has captions for {', '.join(sorted(annotations))}. "
            f"Add the file, or choose two splits with {FLAG}",
        )
    train = {} if lacks_training else _read_index(annotations[train_split], f"{root}: captions_{train_split}.json")
    val = _read_index(annotations[val_split], f"{root}: captions_{val_split}.json")
    shared = train.keys() & val.keys()
    require(
        not shared,
        f"{train_split} and {val_split} share {len(shared):,} image ids, such as {min(shared, default=0)}, so "
        f"validation would use training images. Choose splits of one year, as in {FLAG} '[train2014,val2014]'",
    )
    report = Report(f"COCO's own {val_split if lacks_training else ' and '.join(splits)}", layout="COCO")
    if lacks_training:
        report.notes.append(f"there is no {train_split}/ or {train_split}.zip")
    train_entries = () if lacks_training else _entries(root, train_split, train)
    return replace(collect(train_entries, _entries(root, val_split, val), limit, root, report), published_splits=True)


def _default_splits(root: Path, annotations: dict[str, Stored | None]) -> tuple[str, str]:
    """Return the training and validation splits of the only year that has captions."""
    matches = [re.fullmatch(r"(train|val)(\d*)", split) for split in annotations]
    years = sorted({match[2] for match in matches if match})
    choices = " or ".join(f"{FLAG} '[train{year},val{year}]'" for year in years) or f"{FLAG} '[TRAIN,VAL]'"
    require(len(years) == 1, f"{root} holds captions for {', '.join(sorted(annotations))}; choose with {choices}")
    return f"train{years[0]}", f"val{years[0]}"


def _read_index(file: Stored | None, name: str) -> Index:
    """Read a caption file, and return the file name and the captions of each image id."""
    document = parse_json(read_text(file, name), name)
    captions = defaultdict(list)
    for _, image_id, caption in _records(document, "annotations", "image_id", "caption", name):
        captions[image_id].append(caption)
    files: dict[int, str] = {}
    for where, image_id, written in _records(document, "images", "id", "file_name", name):
        file_name = listed_name(written, where)
        require(files.setdefault(image_id, file_name) == file_name, f"{where}: id {image_id} names a second file")
    require(len(set(files.values())) == len(files), f"{name} lists one file under two image ids")
    return {image_id: (files.get(image_id), captions[image_id]) for image_id in sorted(files.keys() | captions.keys())}


def _records(document: Any, table: str, id_key: str, text_key: str, name: str) -> Iterator[tuple[str, int, str]]:
    """Yield the location, the id and the text of each record in one table of a caption file."""
    records = document.get(table) if isinstance(document, dict) else None
    if not isinstance(records, list):
        raise UserError(f'{name} is not a COCO caption file: it has no "{table}" list')
    for number, record in enumerate(records):
        where = f"{name}, {table}[{number}]"
        if not (isinstance(record, dict) and type(record.get(id_key)) is int and type(record.get(text_key)) is str):
            raise UserError(f'{where} needs an integer "{id_key}" and a string "{text_key}"')
        yield where, record[id_key], record[text_key]


def _image_places(root: Path, split: str) -> tuple[list[str], Path | None]:
    """Return the folders and the zip file that may hold the split's images."""
    possible_folders = (root / split / split, root / split, root / "images" / split)
    possible_zips = (root / f"{split}.zip", root / f"images/{split}.zip")
    folders = [str(folder) for folder in possible_folders if folder.is_dir()]
    return folders, next((path for path in possible_zips if path.is_file()), None)


def _entries(root: Path, split: str, index: Index) -> Iterator[Entry]:
    """Yield an entry for each image id. Look for its file in the split's folders first, and then in its zip file."""
    folders, zip_path = _image_places(root, split)
    require(folders or zip_path, f"{root} has captions for {split}, but no {split}/, images/{split}/ or {split}.zip")
    archive = None
    for image_id, (file_name, captions) in index.items():
        if file_name is None:
            yield Skip(f"{split}/image id {image_id}", 'the id has captions but is not among the "images"')
            continue
        name = f"{split}/{file_name}"
        image: Stored | None = next(filter(None, (find_file(f"{folder}/{file_name}") for folder in folders)), None)
        if image is None and zip_path:
            archive = archive or Zip(zip_path)
            image = archive.find(name)
        yield examine(name, captions, image)
