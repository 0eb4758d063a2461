"""A grid to compare by eye: prompts down the side, and one setting across."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from PIL import Image

from icfg.experiments.figures import load, sampling_of, save_numbers
from icfg.experiments.grid_plan import Column
from icfg.runtime import processes
from icfg.runtime.errors import warn
from icfg.runtime.nested import Settings, differences
from icfg.runtime.sections import require_registered, require_used, updated
from icfg.runtime.seeding import seed_torch
from icfg.storage.grids import labelled_grid
from icfg.storage.records import Row


@dataclass(frozen=True)
class Drawn:
    """The images of one column, and how they were made."""

    images: list[Image.Image]
    record: Row
    latent_shape: tuple[int, ...]


def draw_comparison(
    prompts: Sequence[str], columns: Sequence[Column], places: Settings, batch_size: int, labels: bool, out: Path
) -> None:
    """Write the grid, and beside it a JSON file with the settings and seeds of each column."""
    drawn: list[Drawn] = []
    for (checkpoint, weights), group in groupby(columns, key=lambda column: (column.checkpoint, column.weights)):
        drawn += _draw_columns(checkpoint, weights, list(group), prompts, places, batch_size)
    _warn_of_other_differences(columns, drawn)
    rows = list(zip(*(column.images for column in drawn), strict=True))
    sheet = labelled_grid(rows, prompts, [column.label for column in columns]) if labels else labelled_grid(rows)
    sheet.save(out)
    save_numbers({"prompts": list(prompts), "columns": [column.record for column in drawn]}, out)


def _draw_columns(
    checkpoint: str,
    weights: str | None,
    columns: list[Column],
    prompts: Sequence[str],
    places: Settings,
    batch_size: int,
) -> list[Drawn]:
    """Generate the columns that share one set of weights."""
    pipeline, origin = load(checkpoint, weights, {}, places)
    stored = pipeline.metadata
    settings = [updated(stored, column.changes) for column in columns]  # A bad value is refused before any sampling.
    for column, metadata in zip(columns, settings, strict=True):
        require_used(column.changes, metadata)
        require_registered(metadata.sampler)

    drawn = []
    for column, metadata in zip(processes.progress(columns, "sampling"), settings, strict=True):
        pipeline.metadata = replace(stored, guidance=metadata.guidance, sampler=metadata.sampler)
        seed_torch(pipeline.device, column.seeds[0])  # A plugin may draw from torch's global generator.
        images = pipeline(prompts, column.seeds, batch_size=batch_size)
        record = {"label": column.label, **origin, "seeds": list(column.seeds), **sampling_of(metadata)}
        drawn.append(Drawn(images, record, pipeline.network.shapes.latent))
    return drawn


def _warn_of_other_differences(columns: Sequence[Column], drawn: list[Drawn]) -> None:
    """Checkpoints bring their own defaults, so columns can differ in more than their labels say."""
    first = drawn[0]
    for column, other in zip(columns[1:], drawn[1:], strict=True):
        if column.checkpoint == columns[0].checkpoint:
            continue
        pair = f"{columns[0].label} and {column.label}"
        if other.latent_shape != first.latent_shape:
            warn(f"{pair} have latents of different shapes, so they share their seeds but not their noise")
        changes = [
            change
            for key in ("weights", "guidance", "sampler")
            for change in differences(first.record[key], other.record[key], key)
        ]
        if changes:
            warn(f"{pair} are each sampled with their own defaults ({'; '.join(changes)}); a flag sets one for all")
