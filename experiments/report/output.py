"""Write a report's files in place of those of an earlier report, and never in place of any other file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from icfg.experiments.report import SUFFIXES, formats, latex
from icfg.experiments.report.blocks import Block, Gallery, Plot, Table
from icfg.experiments.report.ownership import is_marked, is_sealed, sealed
from icfg.runtime.errors import require
from icfg.runtime.files import write_bytes


def folder_of(out: Path) -> Path:
    """Return the folder that gets a file for each plot and each table."""
    return out.with_name(f"{out.stem}-files")


def require_free(out: Path) -> None:
    """Refuse an `out` whose four files or whose folder would clash with something of the user's."""
    for path in map(out.with_suffix, SUFFIXES):
        free = not os.path.lexists(path) or is_marked(path)
        require(free, f"{path} exists and is not an earlier report; choose another --out")
    folder = folder_of(out)
    require(folder.is_dir() or not os.path.lexists(folder), f"{folder} is not a folder; choose another --out")


def write_files(blocks: Sequence[Block], out: Path) -> list[Path]:
    """Write all the files, or none if there is a clash. Returns the four files and the folder."""
    folder = folder_of(out)
    parts = {folder / name: sealed(name, content) for name, content in _parts(blocks)}
    texts = (formats.to_html(blocks), formats.to_markdown(blocks), formats.to_csv(blocks), latex.to_fragment(blocks))
    whole = {out.with_suffix(suffix): text.encode() for suffix, text in zip(SUFFIXES, texts, strict=True)}

    require_free(out)
    for path in parts:
        require(
            not os.path.lexists(path) or is_sealed(path),
            f"{path} was edited, or is not an earlier report's file; rename it, or choose another --out",
        )

    folder.mkdir(parents=True, exist_ok=True)
    for path in list(folder.iterdir()):
        if path not in parts and is_sealed(path):
            path.unlink()
    for path, content in (parts | whole).items():
        write_bytes(path, content)
    return [*whole, folder]


def _parts(blocks: Sequence[Block]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file in the folder."""
    for block in blocks:
        if isinstance(block, Table):
            yield f"{block.name}.tex", latex.to_booktabs(block).encode()
        elif isinstance(block, Gallery):
            yield from ((f"{image.name}.pdf", image.pdf) for image in block.images if isinstance(image, Plot))
