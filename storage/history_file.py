"""Reads and writes a run's history.json: one entry per start, with its `step`, `settings` and `flags`."""

from pathlib import Path
from typing import Any

from icfg.runtime.files import Format
from icfg.storage.run import Run

FORMAT = Format("icfg-history", 1)
HistoryEntry = dict[str, Any]


def get_history_path(run: Run) -> Path:
    return run.folder / "history.json"


def read_history(run: Run) -> list[HistoryEntry]:
    """Return the entries, oldest first. The list is empty if the run has no history.json."""
    path = get_history_path(run)
    return FORMAT.read(path)["entries"] if path.exists() else []


def write_history(run: Run, entries: list[HistoryEntry]) -> None:
    FORMAT.write(get_history_path(run), {"entries": entries})
