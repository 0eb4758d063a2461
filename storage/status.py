"""Where runs stand, read from the ends of their logs. Nothing here imports torch, or writes to a run."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from icfg.runtime.errors import require
from icfg.storage.protocols import list_protocol_differences
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.scores import find_final_score, format_score, group_by_protocol, rank_checkpoints

SPEED_ROWS = 5  # The speed is the median of this many rows, since one row may hold a compilation or a stall.
MAX_SEARCH_DEPTH = 3  # This reaches runs/STUDY/VARIANT/SEED from runs/.
COLUMNS = ("run", "state", "step", "saved", "logged", "images/s", "time left", "loss", "best score")


@dataclass(frozen=True)
class Status:
    """Where one run stands. What is not known is None."""

    name: str
    state: str  # "live", "stopped", "finished", "imported" or "not begun"
    step: int  # The last one that was logged or saved.
    planned_steps: int | None
    saved_step: int | None
    seconds_since_logging: float | None
    images_per_second: float | None
    seconds_left: float | None  # For the training steps alone. A stopped run goes on from its saved step.
    loss: float | None
    best_row: Row | None
    has_only_other_protocols: bool  # Whether the run has scores, and none of them is under its own settings.
    final_row: Row | None  # The score of the last step over more samples than `best_row`.


def find_runs(path: Path, max_depth: int = MAX_SEARCH_DEPTH) -> list[Run]:
    """Return the run at `path`, or else those up to `max_depth` levels below it, such as the runs of a study.

    A run with a corrupt or missing run.json is included, so that reading its status reports the error.
    """
    if not path.is_dir():
        return []
    if (run := Run(path)).has_run_files():
        return [run]
    children = sorted(child for child in path.glob("*/") if not child.name.startswith(".")) if max_depth else []
    return [run for child in children for run in find_runs(child, max_depth - 1)]


def read_status(run: Run) -> Status:
    require(run.exists(), f"{run.folder} is not a run; give folders that train.py or tools/convert.py import wrote")
    run.require_checkpoints_in_place()
    is_live = run.is_live()  # This is asked first, so that a run which ends meanwhile is not taken for a stopped one.
    settings, saved_step = run.stored_settings(), max(run.steps(), default=None)
    log = [row for row in run.metrics.read_last(SPEED_ROWS) if "step" in row]
    train = settings.get("train", {})
    planned_steps = train.get("steps")
    step = max(log[-1]["step"] if log else 0, saved_step or 0)

    if is_live:
        state = "live"
    elif not log and saved_step is None:
        state = "not begun"
    elif not log and saved_step is not None and not run.checkpoint(saved_step).metadata.recipe:
        state, planned_steps = "imported", None
    else:
        state = "finished" if planned_steps and (saved_step or 0) >= planned_steps else "stopped"

    speeds = [row["images_per_second"] for row in log if row.get("images_per_second")]
    speed, seconds_left = statistics.median(speeds) if speeds else None, None
    if speed and planned_steps and "batch_size" in train and state != "finished":
        steps_left = max(0, planned_steps - (step if is_live else saved_step or 0))
        seconds_left = steps_left * train["batch_size"] / speed
    ranking = rank_checkpoints(run, settings)
    final_rows = (find_final_score(run, rows[0]["protocol"]) for rows in group_by_protocol(ranking.rows))
    return Status(
        name=str(run.folder),
        state=state,
        step=step,
        planned_steps=planned_steps,
        saved_step=saved_step,
        seconds_since_logging=max(0, time.time() - run.metrics.path.stat().st_mtime) if log else None,
        images_per_second=speed,
        seconds_left=seconds_left,
        loss=log[-1].get("loss") if log else None,
        best_row=ranking.best_row,
        has_only_other_protocols=bool(ranking.other_protocols),
        final_row=next(filter(None, final_rows), None),
    )


def status_table(statuses: Sequence[Status]) -> str:
    """Return a line for each run, in aligned columns."""
    rows = [COLUMNS, *map(_cells, statuses)]
    if any(status.final_row for status in statuses):
        final_column = ["final score", *(_format_final_cell(status.final_row) for status in statuses)]
        rows = [(*row, cell) for row, cell in zip(rows, final_column, strict=True)]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    protocols = [status.best_row["protocol"] for status in statuses if status.best_row]
    if any(list_protocol_differences(protocols[0], protocol) for protocol in protocols):
        lines.append("These scores are not all of one protocol. tools/report.py shows which of them compare.")
    return "\n".join(lines)


def _cells(status: Status) -> tuple[str, ...]:
    age = status.seconds_since_logging
    return (
        status.name if status.name.isprintable() else ascii(status.name),
        status.state,
        f"{status.step:,} of {status.planned_steps:,}" if status.planned_steps else f"{status.step:,}",
        "-" if status.saved_step is None else f"{status.saved_step:,}",
        "-" if age is None else f"{_duration(age)} ago",
        "-" if status.images_per_second is None else f"{status.images_per_second:,.1f}",
        "-" if status.seconds_left is None else _duration(status.seconds_left),
        "-" if status.loss is None else f"{status.loss:.4f}",
        _format_best_cell(status),
    )


def _format_best_cell(status: Status) -> str:
    if (row := status.best_row) is None:
        return "none (several other protocols)" if status.has_only_other_protocols else "-"
    weights = row["protocol"]["weights"]
    notes = [weights] * (weights != "ema") + ["other protocol"] * status.has_only_other_protocols
    cell = f"{format_score(row, row['protocol']['metrics'][0])} at step {row['step']:,}"
    return f"{cell} ({', '.join(notes)})" if notes else cell


def _format_final_cell(row: Row | None) -> str:
    if row is None:
        return "-"
    return f"{format_score(row, row['protocol']['metrics'][0])} on {row['protocol']['samples']:,} samples"


def _duration(seconds: float) -> str:
    """Return a time in its two largest units, as in "2d 5h"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m {seconds}s" if minutes else f"{seconds}s"
