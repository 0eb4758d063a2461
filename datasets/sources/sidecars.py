"""Reads images whose captions are in files of their own, as kohya's scripts, CUB and WebDatasets store them."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from icfg.datasets.sources.borders import original_size
from icfg.datasets.sources.columns import CAPTIONS, Column, Columns
from icfg.datasets.sources.companions import find_companions
from icfg.datasets.sources.files import Files, Span, is_image, parse_json, read_text, suffix_of
from icfg.datasets.sources.items import NO_URL, Labels, Listed, Listing, Skip, examine
from icfg.datasets.sources.json_tables import as_record
from icfg.datasets.sources.keywords import find_mark
from icfg.datasets.sources.pairing import Pairing, best_pairing, pair, require_related, same_key, same_name
from icfg.datasets.sources.tables import Row, parse_list
from icfg.runtime.errors import UserError, require

MAX_SIDECAR_BYTES = 2**20
TEXT_SUFFIXES = (".txt", ".caption")
RARER_TEXT_SUFFIXES = (".text", ".captions", ".prompt")  # These count only if no image has one of the above.
RARER_IMAGE_SUFFIXES = (".image", ".img")


def find_txt(names: Collection[str]) -> list[str]:
    """List the .txt files that have an image of the same name."""
    stems = {name.rpartition(".")[0] for name in names if is_image(name)}
    return [name for name in names if name.lower().endswith(".txt") and name.rpartition(".")[0] in stems]


def read_texts(files: Files, columns: Columns) -> Listing | None:
    """List the images with the captions in their text files. The result is None if no image has such a file."""
    images, labels = _images(files, columns.image), Labels()
    kinds = [TEXT_SUFFIXES, RARER_TEXT_SUFFIXES]
    if columns.caption.is_chosen:
        kinds = [(*TEXT_SUFFIXES, *RARER_TEXT_SUFFIXES, suffix_of(f".{columns.caption.usual[0]}"))]
    for suffixes in kinds:
        texts = [name for name in files if suffix_of(name) in suffixes and suffix_of(name) != ".json"]
        pairing = best_pairing(images, texts, columns)
        if paired := pairing.paired():
            records = pair(pairing.partners, _json_files(files), pairing.rule)
            listed = [*_list_images(files, pairing, records, columns, labels), *_orphans(files, texts, pairing)]
            return Listing(listed, _describe("caption files", pairing), paired | records.paired(), labels)
    return None


def read_records(files: Files, columns: Columns) -> Listing | None:
    """List the images with the captions in their .json files. The result is None if no image has such a file."""
    records = best_pairing(_images(files, columns.image), _json_files(files), columns._replace(caption=CAPTIONS))
    if not (paired := records.paired()):
        return None
    listed = list(_list_images(files, None, records, columns, labels := Labels()))
    return Listing(listed, _describe("JSON records", records), paired, labels)


def _images(files: Files, column: Column) -> list[str]:
    if column.is_chosen:
        return [name for name in files if is_image(name) or column.accepts(suffix_of(name))]
    return [name for name in files if is_image(name)] or [n for n in files if suffix_of(n) in RARER_IMAGE_SUFFIXES]


def _json_files(files: Files) -> list[str]:
    return [name for name in files if suffix_of(name) == ".json"]


def _describe(kind: str, pairing: Pairing) -> str:
    image, names = next((image, names) for image, names in pairing.partners.items() if names)
    return f"{kind}, such as {' and '.join(names[:3])} for {image}"


def _list_images(
    files: Files, texts: Pairing | None, records: Pairing, columns: Columns, labels: Labels
) -> Iterator[Listed]:
    """Yield each image that is not a companion. Without `texts`, its captions are in its records."""
    pairing = texts or records
    owners = defaultdict(list)
    for image, names in pairing.partners.items():
        for name in names:
            owners[name].append(image)
    bare = {image for image, names in pairing.partners.items() if not names}
    companions = find_companions(bare, pairing.partners.keys() - bare)
    for image, names in pairing.partners.items():
        if image in companions:
            continue
        try:
            for name in names:
                _require_one_owner(owners[name], pairing, columns.image)
            row = Row.of(" and ".join(records.partners[image]), record := _read_record(files, records.partners[image]))
            labels.add(image, record.items(), *filter(columns.caption.accepts, record))
            if names and not find_mark(posixpath.dirname(image)):
                labels.add(image, [("caption_directory", posixpath.dirname(names[0]))])
            if texts:
                _require_one_field(names, texts, row, columns.caption)
                captions = [text for name in names for text in _read_captions(files, name, "url" in record)]
            elif names and row.title(columns.caption) is None:
                raise columns.caption.missing(row.titles, row.where)
            else:
                captions = row.texts(columns.caption)
            if names and not columns.caption.is_chosen:
                require_related(image, names[0])
            entry = examine(image, captions, files[image], original_size(record))
            yield Listed(entry, files[image], _repeat_key(record, files[image]))
        except (UserError, OSError) as error:
            yield Listed(Skip(image, str(error)), files[image])


def _require_one_owner(images: list[str], pairing: Pairing, column: Column) -> None:
    if len(images) > 1:
        first, second = map(pairing.field, images[:2])
        choice = f", or choose {first} or {second} with {column.flag}" if first != second else ""
        raise UserError(f"{images[0]} and {images[1]} share one caption file; rename or remove all but one{choice}")


def _require_one_field(names: list[str], pairing: Pairing, record: Row, column: Column) -> None:
    """Files of one name are all read. Those of other fields or folders may be tags, labels or translations."""
    if pairing.rule is not same_name and names:
        fields = list(dict.fromkeys(map(pairing.field, names)))
        if not column.is_chosen and not any(map(column.accepts, fields[0].split(".")[:1])):
            fields += filter(None, [record.title(column)])
        require(
            len(fields) == 1,
            f"it has texts in {' and '.join(fields[:10])}, so which are its captions? Choose with {column.flag}",
        )
        folders = list(dict.fromkeys(map(posixpath.dirname, names)))
        require(len(folders) == 1, f"it has caption files in {' and '.join(folders[:2])}; keep them in one folder")


def _read_record(files: Files, names: list[str]) -> dict[str, Any]:
    records = (as_record(parse_json(read_text(files[name], name, MAX_SIDECAR_BYTES), name)) for name in names)
    return {key: value for record in records for key, value in record.items()}


def _read_captions(files: Files, name: str, from_img2dataset: bool) -> list[str]:
    """People write one caption on each line. img2dataset writes one caption, which may hold line breaks."""
    text = read_text(files[name], name, MAX_SIDECAR_BYTES)
    if (listed := parse_list(text, name)) is not None:
        return listed
    return [text] if from_img2dataset else text.split("\n")


def _repeat_key(record: dict[str, Any], image: object) -> str | None:
    if url := record.get("url"):
        return f"url {url}"
    return NO_URL if isinstance(image, Span) and image.is_in_tar else None


def _orphans(files: Files, texts: list[str], pairing: Pairing) -> Iterator[Listed]:
    """Yield the caption files that have no image. A text elsewhere, or of another kind, is not a caption file."""
    paired = pairing.paired()
    rule = pairing.rule if pairing.rule is same_key else same_name
    kinds = {(posixpath.dirname(name), rule(name)[1]) for name in paired}
    orphans = [name for name in texts if name not in paired and (posixpath.dirname(name), rule(name)[1]) in kinds]
    if not orphans:
        return
    companions = find_companions(orphans, [image for image, names in pairing.partners.items() if names])
    unread = files.keys() - pairing.partners.keys() - {*texts, *_json_files(files)}
    owner_of = {
        text: name for name, names in pair(sorted(unread), orphans, pairing.rule).partners.items() for text in names
    }
    for name in orphans:
        if name in owner_of and not is_image(owner_of[name]):
            kind = suffix_of(owner_of[name])[1:].upper()
            yield Listed(Skip(owner_of[name], f"{kind} is not a supported image format; convert it to JPEG or PNG"))
        elif name not in companions and name not in owner_of:
            yield Listed(Skip(name, "the caption file has no image"))
