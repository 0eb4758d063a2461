"""Separates samples from grids, plots and other images beside them, by image size. Nothing here imports torch."""

import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, permutations
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from icfg.datasets.images import FORMATS, decode_image
from icfg.datasets.prefetch import prefetch
from icfg.datasets.sources.files import Tree
from icfg.runtime.errors import UserError, require, warn_for_all

Size = tuple[int, int]  # Width and height.
Sizes = dict[str, Size]  # By image name.
# A size keeps only the images of that size. "any" accepts mixed sizes, and "auto" refuses them if one size dominates.
SizeFilter = Size | Literal["auto", "any"]

DOMINANT_FRACTION = 2 / 3  # Two samples and one other image per prompt reach this.
TILE_SIZE_COUNT = 4  # This many of the most frequent sizes are tried as the tile size of grids.
MAX_PADDING = 32  # Pixels between the tiles of a grid.
THUMBNAIL_SIDE = 8
TILE_TOLERANCE = 0.2  # The RMS difference of a tile from its sample, relative to the tile's contrast. JPEG needs it.
# As in grid.png, grid-0001.png and 12_samples_grid.png. A file that is named by its prompt has further words.
GRID_STEM = re.compile(r"[\W\d_]*((samples?|images?|all)[\W\d_]*)?(grid|montage|contact.?sheet)[\W\d_]*", re.IGNORECASE)
CHUNK_SIZE = 256
THREAD_COUNT = 8


def parse_size_filter(text: str) -> SizeFilter:
    """Parse the value of --image_size."""
    if match := re.fullmatch(r"([0-9]{1,6})(?:[x×]([0-9]{1,6}))?", text.lower()):
        return int(match[1]), int(match[2] or match[1])
    require(text in ("auto", "any"), f"--image_size: expected WIDTHxHEIGHT, auto or any, got {text!r}")
    return "auto" if text == "auto" else "any"


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def filter_samples(paths: Tree, directory: Path, size_filter: SizeFilter) -> Sizes:
    """Return the sizes of those images in `paths` that are samples, and warn of the excluded ones."""
    sizes = _read_sizes(paths)
    if isinstance(size_filter, tuple):
        excluded = {name for name, size in sizes.items() if size != size_filter}
        require(
            len(excluded) < len(sizes),
            f"{directory} has no image of --image_size {format_size(size_filter)}; it has {_describe_sizes(sizes)}",
        )
        sizes = _exclude_images(sizes, excluded, f"images of another size than --image_size {format_size(size_filter)}")
    else:
        for tile_size, _ in Counter(sizes.values()).most_common(TILE_SIZE_COUNT):
            sizes = _exclude_images(sizes, _find_grids(paths, sizes, tile_size), "grids of the other images")
        _check_mixed_sizes(sizes, directory, is_strict=size_filter == "auto")
    if size_filter != "any":
        _require_no_grid_names(sizes, directory)
    return sizes


def _require_no_grid_names(names: Iterable[str], directory: Path) -> None:
    """Refuse images that are named as grids. Their size does not reveal them if they were resized to the samples'."""
    if grid_names := [name for name in names if GRID_STEM.fullmatch(posixpath.basename(name).rpartition(".")[0])]:
        raise UserError(
            f"{directory} has {len(grid_names):,} images that are named as grids, such as {grid_names[0]}. Move them "
            "out of the directory, or pass --image_size any to score them too"
        )


def _read_sizes(paths: Tree) -> Sizes:
    """Read the size of each image from its header."""

    def read_size(path: str) -> Size:
        try:
            with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
                return image.size
        except Exception:  # Pillow raises unrelated types. The decoder's error names the cause.
            return _decode_file(path).size

    values = list(paths.values())
    chunks = (values[start : start + CHUNK_SIZE] for start in range(0, len(values), CHUNK_SIZE))
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images, which are refused when decoded.
        sizes = prefetch(lambda chunk: list(map(read_size, chunk)), chunks, THREAD_COUNT, ahead=THREAD_COUNT)
        return dict(zip(paths, chain.from_iterable(sizes), strict=True))


def _decode_file(path: str) -> Image.Image:
    try:
        return decode_image(Path(path).read_bytes())
    except UserError as error:
        raise UserError(f"{path} {error}; repair or remove it") from None


def _exclude_images(sizes: Sizes, excluded: set[str], description: str) -> Sizes:
    if excluded:
        example = f"{min(excluded)} ({format_size(sizes[min(excluded)])})"
        warn_for_all(f"{description} are left out: {len(excluded):,}, such as {example}")
    return {name: size for name, size in sizes.items() if name not in excluded}


def _describe_sizes(sizes: Sizes) -> str:
    counts, examples = Counter(sizes.values()), {size: name for name, size in reversed(sizes.items())}
    parts = [f"{count:,} of {format_size(size)} (such as {examples[size]})" for size, count in counts.most_common(3)]
    return ", ".join(parts) + (f" and {len(counts) - 3:,} more sizes" if len(counts) > 3 else "")


def _check_mixed_sizes(sizes: Sizes, directory: Path, is_strict: bool) -> None:
    """Refuse sizes which suggest that some images are not samples. Photos have many sizes, and are accepted.

    That is so if one size dominates, in either orientation, or if one of a few sizes is that of a grid of another.
    """
    counts = Counter(sizes.values())
    if len(counts) == 1:
        return
    dominant_count = max(Counter(tuple(sorted(size)) for size in sizes.values()).values())
    has_outliers = DOMINANT_FRACTION * len(sizes) <= dominant_count < len(sizes)
    if len(counts) <= TILE_SIZE_COUNT:
        has_outliers |= any(_find_borders(size, tile_size) for size, tile_size in permutations(counts, 2))
    sample_size = min(counts, key=lambda size: (-counts[size], size))
    problem = f"{directory} has images of different sizes: {_describe_sizes(sizes)}"
    require(
        not (has_outliers and is_strict),
        f"{problem}. Some may be grids or plots. Pass --image_size {format_size(sample_size)} "
        "to score only that size, or --image_size any to score them too",
    )
    if has_outliers or is_strict:
        warn_for_all(f"{problem}. All of them are used")


def _find_grids(paths: Tree, sizes: Sizes, tile_size: Size) -> set[str]:
    """Return the images whose size is that of a grid of `tile_size` images, and whose first tile is one of those."""
    borders = {size: _find_borders(size, tile_size) for size in set(sizes.values())}

    def read_first_tiles(name: str) -> list[tuple[str, np.ndarray]]:
        image, (width, height) = _decode_file(paths[name]), tile_size
        boxes = [(border, border, border + width, border + height) for border in borders[sizes[name]]]
        return [(name, _make_thumbnail(image.crop(box))) for box in boxes]

    candidates = [name for name, size in sizes.items() if borders[size]]
    if not candidates:
        return set()
    named_tiles = chain.from_iterable(prefetch(read_first_tiles, candidates, THREAD_COUNT, ahead=THREAD_COUNT))
    tile_owners, thumbnails = map(np.array, zip(*named_tiles, strict=True))
    tiles = thumbnails.reshape(len(thumbnails), -1)
    tolerances = np.maximum(1.0, TILE_TOLERANCE**2 * thumbnails.var(axis=(1, 2)).mean(axis=1)) * tiles.shape[1]
    tile_norms = np.square(tiles).sum(axis=1)
    grids: set[str] = set()
    for samples in _read_thumbnails([paths[name] for name, size in sizes.items() if size == tile_size]):
        squared_distances = tile_norms + (np.square(samples).sum(axis=1) - 2 * tiles @ samples.T).min(axis=1)
        grids.update(tile_owners[squared_distances <= tolerances].tolist())
        if len(grids) == len(candidates):
            break
    return grids


def _find_borders(size: Size, tile_size: Size) -> set[int]:
    """Return each outer border width with which two or more tiles fill `size`. It is 0, or equal to the padding."""
    borders = set()
    for padding in range(MAX_PADDING + 1):
        for border in (0, padding):
            (column_count, extra_width), (row_count, extra_height) = (
                divmod(length - 2 * border + padding, tile_length + padding)
                for length, tile_length in zip(size, tile_size, strict=True)
            )
            if extra_width == extra_height == 0 and column_count > 0 and column_count * row_count > 1:
                borders.add(border)
    return borders


def _read_thumbnails(paths: list[str]) -> Iterator[np.ndarray]:
    """Yield chunks of flattened thumbnails."""
    stream = prefetch(lambda path: _make_thumbnail(_decode_file(path)).ravel(), paths, THREAD_COUNT, ahead=CHUNK_SIZE)
    while chunk := list(islice(stream, CHUNK_SIZE)):
        yield np.stack(chunk)


def _make_thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX), np.float64)
