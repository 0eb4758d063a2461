"""Lists a directory or an .npz file of images from any model, with their prompts. Nothing here imports torch."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from icfg.datasets import manifest
from icfg.datasets.sources.columns import USUAL_COLUMNS, Columns
from icfg.datasets.sources.files import (
    IMAGE_SUFFIXES,
    Files,
    InMemory,
    Tree,
    check_size,
    find_file,
    is_image,
    listed_name,
    walk,
)
from icfg.datasets.sources.items import MAX_IMAGE_BYTES, Item
from icfg.evaluation.image_prompts import Prompts, find_prompts, warn_of_missing_images
from icfg.evaluation.npz_images import NpzImageReader, is_npz
from icfg.evaluation.sample_filter import Size, SizeFilter, filter_samples, format_size
from icfg.runtime.errors import DamagedError, UserError, describe, require, warn_for_all
from icfg.runtime.nested import differences
from icfg.runtime.texts import tidy
from icfg.storage.records import Records, Row
from icfg.storage.run import Run
from icfg.storage.samples import INDEX

MAX_IMAGES = 10**6
GENEVAL_SAMPLE = re.compile(r"((?:.*/)?[0-9]+)/samples/[^/]+")


@dataclass(frozen=True)
class ImageFolder:
    """Images in the order of their names. An item's one caption is its prompt, and it has none if that is unknown."""

    path: Path
    items: list[Item]
    prompts_from: str | None = None  # Where the prompts were found, in words.
    prompts_error: str | None = None  # Why the prompts could not be read. Only a metric that reads them raises it.
    image_size: Size | None = None  # None if the sizes differ.
    files: Files = field(default_factory=dict, repr=False)  # All files, among which the prompts are searched.
    index_rows: dict[str, Row] = field(default_factory=dict, repr=False)  # From samples.jsonl, by image name.

    def refuse_image(self, name: str, reason: str) -> NoReturn:
        raise UserError(f"{self.path / name} {reason}; repair or remove it")


def open_image_folder(
    path: Path, table: Path | None = None, columns: Columns = USUAL_COLUMNS, size_filter: SizeFilter = "any"
) -> ImageFolder:
    """List the images with their prompts. `table` is a caption table or a list of prompts."""
    require(table is None or table.is_file(), f"{table} is not a file")
    images = list_images(path, size_filter)
    origin: str | None
    try:
        if images.index_rows and table is None:
            prompts = _prompts_of_index(images.index_rows, path)
            origin = INDEX if prompts else None
        else:
            prompts, origin = find_prompts(images.files, [item.name for item in images.items], table, columns)
    except (UserError, OSError) as error:
        return replace(images, prompts_error=describe(error))
    items = [replace(item, captions=(prompts[item.name],)) if item.name in prompts else item for item in images.items]
    return replace(images, items=items, prompts_from=origin)


def list_images(path: Path, size_filter: SizeFilter = "any") -> ImageFolder:
    """List the images of an .npz file, or those in a directory and below it, without their prompts."""
    if is_npz(path):
        return _list_npz_images(path, size_filter)
    require(path.is_dir(), f"{path} is not a directory of images or an .npz file")
    require(not Run(path).exists(), f"{path} is a run, and not a folder of images; sample.py makes one from it")
    tree = walk(path)
    names = [name for name in tree if is_image(name)]
    hint = ". To read an .npz file, pass the path of that file" if any(name.endswith(".npz") for name in tree) else ""
    require(names, f"{path} holds no images; their names must end in {', '.join(IMAGE_SUFFIXES)}{hint}")
    _check_image_count(len(names), path)

    index_rows = _listed_samples(tree, names, path)
    names = list(index_rows) or _list_unindexed_samples(tree, names, path)
    files: Files = {name: find_file(file_path) for name, file_path in tree.items()}
    items = []
    for name in names:
        if (file := files[name]) is None:
            raise UserError(f"{tree[name]} is not a readable file; mend or remove it")
        check_size(file, MAX_IMAGE_BYTES, tree[name])
        items.append(Item(name, (), file.size, file))
    sizes = filter_samples({name: tree[name] for name in names}, path, size_filter)
    image_size, *other_sizes = set(sizes.values())
    items = [item for item in items if item.name in sizes]
    return ImageFolder(path, items, image_size=None if other_sizes else image_size, files=files, index_rows=index_rows)


def _list_npz_images(path: Path, size_filter: SizeFilter) -> ImageFolder:
    reader = NpzImageReader(path)
    _check_image_count(reader.image_count, path)
    require(
        size_filter in ("auto", "any", reader.image_size),
        f"--image_size excludes every image of {path}, whose size is {format_size(reader.image_size)}",
    )
    items = reader.list_items()
    files: Files = dict.fromkeys((item.name for item in items), InMemory(b""))
    return ImageFolder(path, items, image_size=reader.image_size, files=files)


def _check_image_count(image_count: int, path: Path) -> None:
    require(image_count <= MAX_IMAGES, f"{path} holds {image_count:,} images; the limit is {MAX_IMAGES:,}")


def _list_unindexed_samples(tree: Tree, names: list[str], path: Path) -> list[str]:
    """Apply what a directory without samples.jsonl says of its images. Sizes cannot reveal these two cases.

    icfg's own figures may all have one size. GenEval's grid of a single sample has the size of that sample.
    """
    for directory, example in {posixpath.dirname(name): name for name in reversed(names)}.items():
        if owner := _describe_figure_directory((path / directory).resolve()):
            raise UserError(f"{path / example} is a figure of {owner}, and not a sample")
    prompt_directories = {match[1] for name in names if (match := GENEVAL_SAMPLE.fullmatch(name))}
    prompt_directories = {directory for directory in prompt_directories if f"{directory}/metadata.jsonl" in tree}
    if excluded := {name for name in names if posixpath.dirname(name) in prompt_directories}:
        warn_for_all(f"images outside GenEval's samples/ are left out: {len(excluded):,}, such as {min(excluded)}")
    return [name for name in names if name not in excluded]


def _describe_figure_directory(directory: Path) -> str | None:
    """Return what icfg wrote into `directory`, if the images there are figures."""
    advice = "(sample.py writes a directory of samples)"
    with suppress(DamagedError):  # Another program may write a run.json beside its samples.
        if Run(directory.parent if directory.name == "previews" else directory).exists():
            return f"a run {advice}"
    if directory.name == "sweep-images" or (directory / "sweep.md").is_file():
        return f"a sweep {advice}"
    if (directory / manifest.FILENAME).is_file() and any(directory.glob("val-*.tar")):
        return "a prepared dataset (pass that as --data.path)"
    return None


def _listed_samples(tree: Tree, names: list[str], folder: Path) -> dict[str, Row]:
    """Return the row of each image that samples.jsonl lists. Any other image, such as a grid, is left out.

    Without that file, the folder takes those of its subfolders. If no image is listed at all, the result is empty.
    """
    indexes = [INDEX] if INDEX in tree else [name for name in tree if posixpath.basename(name) == INDEX]
    rows = {name: row for index in indexes for name, row in _read_index(tree, index).items()}
    unlisted = [name for name in names if name not in rows]
    # A stopped sample.py may leave a broken line, which does no harm if every image has a row.
    for index in indexes if unlisted else ():
        if broken := Records(Path(tree[index])).broken_lines():
            raise UserError(f"{tree[index]}, line {broken[0]} is not a JSON object in UTF-8; mend or delete that line")
    if not rows:
        return {}
    homes = tuple(index.removesuffix(INDEX) for index in indexes)
    if others := [name for name in unlisted if not name.startswith(homes)]:
        raise UserError(f"{folder} holds samples in {homes[0]}, and other images such as {others[0]}; separate them")
    present = {name: rows[name] for name in names if name in rows}
    require(present, f"{tree[indexes[0]]} lists none of the images beside it, such as {names[0]}")
    warn_of_missing_images(sorted(rows.keys() - present.keys()), INDEX)
    if unlisted:
        warn_for_all(f"images that {INDEX} does not list are left out: {len(unlisted):,}, such as {unlisted[0]}")
    _require_one_origin(present, folder)
    return present


def _read_index(tree: Tree, index: str) -> dict[str, Row]:
    """Return the rows of one samples.jsonl, by the names that their images have in the tree."""
    rows: dict[str, Row] = {}
    for row in Records(Path(tree[index])).read():
        if "file" in row:
            name = posixpath.join(posixpath.dirname(index), listed_name(str(row["file"]), tree[index]))
            require(
                rows.setdefault(name, row) == row,
                f"{tree[index]} lists {row['file']} twice, in rows that differ; delete the one that is wrong",
            )
    return rows


def _require_one_origin(rows: dict[str, Row], folder: Path) -> None:
    """sample.py adds to a folder whatever the settings. A score of such a mixture would describe none of them."""
    (first_name, first), *others = rows.items()
    for name, row in others:
        for key in ("step", "weights", "checksum", "guidance", "sampler", "solver_code"):
            if key not in first or key not in row or first[key] == row[key]:
                continue
            was, now = first[key], row[key]
            if isinstance(was, dict) and isinstance(now, dict):  # A later release writes more settings.
                was, now = ({each: values[each] for each in was if each in now} for values in (was, now))
            changes = differences(was, now, key)
            require(
                not changes,
                f"{folder} mixes images of different weights or settings, such as {first_name} and {name} "
                f"({'; '.join(changes)[:200]}); sample each kind into a folder of its own",
            )


def _prompts_of_index(rows: dict[str, Row], folder: Path) -> Prompts:
    prompts = {name: row["prompt"] for name, row in rows.items() if isinstance(row.get("prompt"), str)}
    return {name: tidy(prompt, f"the prompt of {folder / name}") for name, prompt in prompts.items()}
