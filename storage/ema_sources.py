"""Selects and records the checkpoints that a post-hoc EMA is reconstructed from. Nothing here imports torch.

The same width at the same step gives other weights from other source checkpoints. So before the first score, the
sources are pinned in the checkpoint's `ema-WIDTH.json`. Before pruning deletes one of them, it stores the weights in
the checkpoint's `ema-WIDTH/`.
"""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from icfg.runtime.errors import require
from icfg.runtime.files import Format, digest
from icfg.storage.checkpoint import CONFIG, Checkpoint
from icfg.storage.history_file import read_history
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.search import Found
from icfg.storage.weight_names import POWER_AVERAGES, posthoc_width

FORMAT = Format("icfg-ema-sources", 1)


class EmaSources(NamedTuple):
    """The inputs that determine every bit of a post-hoc EMA."""

    width: float
    steps: list[int]  # In ascending order. The last one is the EMA's own.
    factors: list[dict[str, float]]  # For each step, the factor of each stored width.
    checksum: str
    is_complete: bool  # Whether `steps` is known to have every earlier permanent checkpoint that the run saved.


def get_pin_path(checkpoint_directory: Path, width: float) -> Path:
    return checkpoint_directory / f"ema-{width}.json"


def get_reconstruction_directory(checkpoint_directory: Path, width: float) -> Path:
    return checkpoint_directory / f"ema-{width}"


def read_pin(checkpoint_directory: Path, width: float) -> EmaSources | None:
    path = get_pin_path(checkpoint_directory, width)
    return EmaSources(**FORMAT.read(path)) if path.exists() else None


def list_pins(checkpoint_directory: Path) -> list[EmaSources]:
    return [EmaSources(**FORMAT.read(path)) for path in sorted(checkpoint_directory.glob("ema-*.json"))]


def is_reconstruction_stored(checkpoint_directory: Path, width: float) -> bool:
    return (get_reconstruction_directory(checkpoint_directory, width) / CONFIG).exists()


def get_stored_widths(checkpoint: Checkpoint) -> list[float]:
    require(
        POWER_AVERAGES in checkpoint.checksums,
        f"{checkpoint.folder} holds no averages from which to make an EMA of another width; train with ema.widths",
    )
    return checkpoint.metadata.recipe["ema"]["widths"]


def list_available_sources(checkpoint: Checkpoint, width: float) -> list[Checkpoint]:
    """Return the checkpoints that an EMA of `width` is reconstructed from unless it is pinned.

    Earlier temporary checkpoints are left out. They are saved by the clock, so the result would differ between runs.
    """
    run = Found(checkpoint, None).run()
    if width in get_stored_widths(checkpoint) or run is None:
        return [checkpoint]
    earlier = [run.checkpoint(step) for step in run.steps() if step < checkpoint.metadata.step]
    return [*(each for each in earlier if each.metadata.permanent and each.path(POWER_AVERAGES).exists()), checkpoint]


def compute_sources_checksum(sources: list[Checkpoint], width: float) -> str:
    return digest([width, *(source.checksums for source in sources)])


def has_all_permanent_steps(run: Run, checkpoint: Checkpoint, source_steps: list[int]) -> bool:
    """Return whether `source_steps` has every step up to `checkpoint` at which the run saved a permanent checkpoint."""
    metadata = checkpoint.metadata
    branch_step = (metadata.recipe.get("branch_from") or {}).get("step", 0)
    history = read_history(run) or [{"step": 0, "settings": run.stored_settings()}]
    expected_steps = {branch_step} - {0}
    for entry, next_entry in pairwise([*history, {"step": metadata.step}]):
        train, evaluation, optimizer = (
            entry["settings"].get(name, {}) for name in ("train", "evaluation", "optimizer")
        )
        if "save_every" not in train:
            return False
        steps = range(max(entry["step"], branch_step) + 1, min(next_entry["step"], metadata.step) + 1)
        for period in filter(None, (train["save_every"], evaluation.get("metrics") and evaluation.get("every"))):
            expected_steps.update(steps[-steps.start % period :: period])
        last_steps = (train["steps"], train["steps"] - optimizer.get("decay_steps", 0))
        expected_steps.update(step for step in last_steps if step in steps)
    return expected_steps <= set(source_steps)


def has_scored_weights(run: Run, row: Row) -> bool:
    """Return whether loading the step and weights of a score is known to give the weights that were scored.

    A row without `weights_checksum` does not record its sources. They are known only if no checkpoint was deleted.
    """
    width = posthoc_width(row["protocol"]["weights"])
    if width is None or width in get_stored_widths(checkpoint := run.checkpoint(row["step"])):
        return True
    if pin := read_pin(checkpoint.folder, width):
        checksum, is_complete = pin.checksum, pin.is_complete
    else:
        sources = list_available_sources(checkpoint, width)
        checksum = compute_sources_checksum(sources, width)
        is_complete = has_all_permanent_steps(run, checkpoint, [source.metadata.step for source in sources])
    return row["weights_checksum"] == checksum if "weights_checksum" in row else is_complete
