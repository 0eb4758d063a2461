"""Recovers an unstated `guidance.v` from the config.yaml and history.json of a run written by version 0.7 or earlier.

Those versions stored the policy's default as a number, where later ones store null. A number that could be a default
is read as null, unless the history shows that a flag set it, in the run or in the run that it was branched from.
"""

import math
from contextlib import suppress
from pathlib import Path

from icfg.runtime.errors import DamagedError, UserError
from icfg.runtime.nested import Settings, merged
from icfg.storage.history_file import HistoryEntry, read_history
from icfg.storage.metadata import could_be_default_v, get_policy_default_v
from icfg.storage.run import Run


def migrate_guidance(settings: Settings, run: Run) -> Settings:
    """Return `settings`, which were stored in `run`, with null in place of a `guidance.v` that was not stated."""
    if not settings.get("guidance", {}).get("v"):
        return settings
    return merged(settings, {"guidance": {"v": _get_stated_v(settings, run)}})


def read_stated_v(run: Run, step: int) -> float | None:
    """Return the `guidance.v` that the history states for the checkpoint at `step`, or None."""
    entries = _read_entries(run, step)
    return _get_stated_v(entries[-1]["settings"], run, step) if entries else None


def _get_stated_v(
    settings: Settings, run: Run, step: float = math.inf, visited: frozenset[Path] = frozenset()
) -> float | None:
    guidance = settings.get("guidance", {})
    v, branch_from = guidance.get("v"), settings.get("branch_from")
    # Neither file's settings have a version. `earlier_weights` was added in the same release as the null `v`.
    if not v or "earlier_weights" in guidance:
        return v
    if not could_be_default_v(v, _get_default_v(settings, run), is_branch=bool(branch_from)):
        return v
    if any(entry["flags"].get("guidance", {}).get("v") == v for entry in _read_entries(run, step)):
        return v
    if branch_from and run.folder not in visited:  # A moved run can name its own directory as `branch_from`.
        path = Path(branch_from)
        parent = Run(path.parent.parent if path.parent.name == run.checkpoints.name else path)
        if _get_stated_v(parent.stored_settings(), parent, visited=visited | {run.folder}) == v:
            return v
    return None


def _get_default_v(settings: Settings, run: Run) -> float:
    """Prefer the checkpoint's value, because the policy in an imported run's config did not train its weights."""
    policy_default_v = get_policy_default_v(settings.get("policy", {}).get("name", ""))
    with suppress(UserError):
        return run.newest(lambda checkpoint: checkpoint.metadata.default_v)
    return policy_default_v


def _read_entries(run: Run, step: float) -> list[HistoryEntry]:
    """Return the entries that precede `step`. Sampling and scoring do not depend on an intact history.json."""
    with suppress(DamagedError):
        return [entry for entry in read_history(run) if entry["step"] < step]
    return []
