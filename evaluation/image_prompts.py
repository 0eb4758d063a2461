"""Finds the prompts of images in tables, caption files and prompt lists. Nothing here imports torch."""

import posixpath
import re
from pathlib import Path

from icfg.datasets.prompts import looks_like_a_table, read_prompts
from icfg.datasets.sources import metadata, sidecars, table_search, tables
from icfg.datasets.sources.columns import IMAGE_FLAG, Columns
from icfg.datasets.sources.files import IMAGE_SUFFIXES, Files, InMemory, find_file, is_image, read_text, suffix_of
from icfg.datasets.sources.image_names import ImagesBelow
from icfg.datasets.sources.items import Item, Listing, Skip
from icfg.runtime.errors import UserError, require, warn_for_all
from icfg.runtime.texts import tidy

Prompts = dict[str, str]  # By image name.

USE_TABLE = f"pass --captions a table with the columns file_name and prompt, or name its columns with {IMAGE_FLAG}"
# A line that starts with a file name or an index, as in "0.png,a cat" and "1. a cat".
KEYED_LINE = re.compile(rf"\W*(\S+({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b|\d+\s*([,;:|]|[.)] ))", re.IGNORECASE)


def find_prompts(files: Files, names: list[str], table: Path | None, columns: Columns) -> tuple[Prompts, str | None]:
    """Return the prompts of the samples `names`, and a description of their origin, which is None without prompts.

    `files` holds all the files of the samples' directory. `table` is the value of --captions.
    """
    if table is not None:
        return _read_prompt_file(files | {table.name: find_file(table)}, names, table, columns), table.name
    if table_names := table_search.imagefolder_tables(files):
        origin = table_names[0] + (f" and {len(table_names) - 1:,} more" if table_names[1:] else "")
        prompts = _read_directory_prompts(files, names, table_names, columns)
        return prompts or _read_tables(files, table_names, columns), origin
    if listing := sidecars.read_texts(files, columns):
        prompts = _get_first_captions(listing)
        return prompts, "the caption files" if prompts else None
    top_level_names = [name for name in files if "/" not in name]
    if len(table_names := table_search.caption_tables(files, top_level_names, columns)) == 1:
        try:
            return _read_tables(files, table_names, columns), table_names[0]
        except UserError as error:  # Nothing declares it as the table of prompts, so it may be a table of anything.
            warn_for_all(f"{table_names[0]} is not read as the prompts: {error}")
    return {}, None


def warn_of_missing_images(missing_names: list[str], table_name: str) -> None:
    if missing_names:
        warn_for_all(
            f"--images lacks {len(missing_names):,} of the images that {table_name} lists, such as {missing_names[0]}"
        )


def _get_first_captions(listing: Listing) -> Prompts:
    """Return the first caption of each image, and warn of those whose caption cannot be used."""
    skips = [image.entry for image in listing.images if image.file and isinstance(image.entry, Skip)]
    if skips:
        warn_for_all(f"images without a usable prompt: {len(skips):,}, such as {skips[0].name} ({skips[0].reason})")
    return {image.name: image.entry.captions[0] for image in listing.images if isinstance(image.entry, Item)}


def _get_prompt(row: tables.Row, columns: Columns) -> str:
    return tidy(next(iter(row.texts(columns.caption)), ""), row.where)


def _read_tables(files: Files, table_names: list[str], columns: Columns) -> Prompts:
    """Read tables that name their images. A name matches an image that differs only in its suffix."""
    listing = metadata.read(files, table_names, columns, with_unlisted=False)
    prompts = _get_first_captions(listing)
    missing_names = [image.name for image in listing.images if isinstance(image.entry, Skip) and image.entry.is_missing]
    # The listed name of each image without a row of its own, by the image's name.
    aliases: dict[str, str] = {}
    unlisted_images = ImagesBelow({name: None for name in files if missing_names and name not in prompts}, "")
    for listed_name in filter(is_image, missing_names):
        name = unlisted_images.find(listed_name.rpartition(".")[0], None)
        if name and not name.endswith(posixpath.basename(listed_name)):
            first_name = aliases.setdefault(name, listed_name)
            require(first_name == listed_name, f"{table_names[0]} lists both {first_name} and {listed_name} for {name}")
    if aliases:
        aliased_files = files | dict.fromkeys(aliases.values(), InMemory(b""))
        captions = _get_first_captions(metadata.read(aliased_files, table_names, columns, with_unlisted=False))
        prompts |= {name: captions[alias] for name, alias in aliases.items() if alias in captions}
    if len(missing_names) == len(listing.images) and not aliases:
        raise UserError(
            f"no file name in {table_names[0]} matches an image: it lists names such as {missing_names[0]}, and the "
            f"images have names such as {next(filter(is_image, files))}"
        )
    warn_of_missing_images(sorted({*missing_names} - {*aliases.values()}), table_names[0])
    return prompts


def _read_directory_prompts(files: Files, names: list[str], table_names: list[str], columns: Columns) -> Prompts:
    """Read GenEval's layout, where a single record without a file name is the prompt of all images in its directory."""
    by_directory = {}
    for table_name in table_names:
        rows = tables.read_rows(files[table_name], table_name, columns.caption, columns.image)
        first_row = next(rows)
        has_file_name = any(isinstance(cell, str) and is_image(cell) for cell in first_row.cells)
        if has_file_name or columns.image.is_chosen or first_row.title(columns.image) is not None:
            return {}
        require(
            next(rows, None) is None,
            f"{table_name} has several records and no column of file names. If record N is the prompt of image N, pass "
            f"it as --captions; otherwise name the column with {IMAGE_FLAG}",
        )
        by_directory[posixpath.dirname(table_name)] = _get_prompt(first_row, columns)
    prompts = {}
    for name in names:
        directory = posixpath.dirname(name)
        while directory and directory not in by_directory:
            directory = posixpath.dirname(directory)
        if prompt := by_directory.get(directory):
            prompts[name] = prompt
    return prompts


def _read_prompt_file(files: Files, names: list[str], path: Path, columns: Columns) -> Prompts:
    """Read --captions: a table that names the images, or else prompts in the order of the images' numbers."""
    if not _is_table(path, columns):
        return _match_by_number(names, read_prompts(path), path)
    try:
        rows = list(tables.read_rows(files[path.name], path.name, columns.caption, columns.image))
    except tables.NoHeaderError as error:
        raise UserError(
            f"{error} with the columns file_name and prompt. A plain list is a .txt file of prompts alone"
        ) from None
    if columns.image.is_chosen or any(row.title(columns.image) for row in rows):
        return _read_tables(files, [path.name], columns)
    _require_row_order(rows, names, path)
    return _match_by_number(names, [_get_prompt(row, columns) for row in rows], path)


def _is_table(path: Path, columns: Columns) -> bool:
    if suffix_of(path.name) in tables.SUFFIXES or any(column.is_chosen for column in columns):
        return True
    text = read_text(find_file(path), path)
    lines = [line for line in text.split("\n") if line.strip()]
    titles = re.split(r"[,;|\t]", lines[0]) if lines else []
    has_header = all(any(map(column.accepts, titles)) for column in columns)
    return has_header or looks_like_a_table(text) or 2 * sum(map(bool, map(KEYED_LINE.match, lines))) > len(lines)


def _require_row_order(rows: list[tables.Row], names: list[str], path: Path) -> None:
    """Refuse a table in which a column may identify the images in another order than that of the rows."""
    stems = {posixpath.basename(name).rpartition(".")[0] for name in names}
    records = [dict(zip(row.titles, row.cells, strict=False)) for row in rows]
    for title in rows[0].titles:
        values = [str(record.get(title)) for record in records]
        if all(re.fullmatch(r"[0-9]{1,18}", value) for value in values):
            numbers = list(map(int, values))
            consecutive = list(range(min(numbers), min(numbers) + len(numbers)))
            is_key = numbers != consecutive and sorted(numbers) == consecutive
        else:
            is_key = any(is_image(value) for value in values) or stems <= set(values)
        require(
            not is_key,
            f"{path}: the column {title!r} may identify the images, so the order of the rows is ambiguous; pass "
            f"{IMAGE_FLAG} {title!r}, or sort the rows by image number and remove that column",
        )


def _match_by_number(names: list[str], prompts: list[str], path: Path) -> Prompts:
    """Give prompt N to each image numbered N. Exactly one number in the names must span 0..count-1 or 1..count."""
    stems = [name.rpartition(".")[0] for name in names]
    numbers = [list(map(int, re.findall(r"[0-9]+", stem))) for stem in stems]
    for name, found in zip(names, numbers, strict=True):
        require(found, f"{path} has no file names, and the name {name} has no number to match with it; {USE_TABLE}")
    fields = list(zip(*numbers, strict=False))  # The first number of every name, the second, and so on.
    matches = {
        tuple(number - min(field) for number in field)
        for field in fields
        if (min(field), max(field)) in ((0, len(prompts) - 1), (1, len(prompts)))
    }
    problem = f"{path} has {len(prompts):,} prompts and no file names"
    widest = max(fields, key=lambda field: len(set(field)))
    require(
        matches,
        f"{problem}, so the images must be numbered 0 to {len(prompts) - 1} or 1 to {len(prompts)}; got {min(widest)} "
        f"to {max(widest)} on {len(names):,} images. Keep only the prompts of these images, or {USE_TABLE}",
    )
    indices, *other_matches = matches
    # Several images may share a prompt if a further number tells them apart, but cats/0.png and dogs/0.png may not.
    is_one_series = len(set(indices)) == len(names) or len({re.sub(r"[0-9]+", "0", stem) for stem in stems}) == 1
    require(
        is_one_series and not other_matches,
        f"{problem}, and the order of names such as {names[0]} and {names[-1]} is ambiguous; {USE_TABLE}",
    )
    if unused := sorted(set(range(len(prompts))) - set(indices)):
        warn_for_all(f"{len(unused):,} prompts of {path} have no image, such as {prompts[unused[0]]!r}")
    return {name: prompts[index] for name, index in zip(names, indices, strict=True) if prompts[index]}
