"""The runs of a report: what they have logged so far, their names, and which are seeds of one recipe."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from icfg.experiments.run_identity import (
    RunIdentity,
    find_seed_mismatch,
    read_identity,
    read_newest_metadata,
    resolve_guidance,
)
from icfg.runtime.errors import UserError, require, warn
from icfg.runtime.paths import distinct_names
from icfg.storage.history_file import read_history
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.records import Records, Row
from icfg.storage.run import Run
from icfg.storage.scores import deciding_scores, read_scores
from icfg.training.config import Config
from icfg.training.config_files import load_run_config

# A report keeps only these columns of a log, as arrays, because the rows of many long runs would fill the memory.
_LOGGED = ("step", "device_hours", "loss", "val_loss", "val_loss_ema", "beta_mean", "beta_std", "beta_bounded")


@dataclass(frozen=True, eq=False)
class Entry:
    """One run of a report, with all that it has logged.

    `scores` are in the order in which they were taken. `log` holds columns in the order of the steps, with NaN where a
    row has no value. It is empty for an imported run, whose config says nothing of how it was trained. `metadata` is
    that of the newest checkpoint, if the run has one.
    """

    name: str
    run: Run
    config: Config
    scores: list[Row]
    log: dict[str, np.ndarray]
    metadata: CheckpointMetadata | None
    identity: RunIdentity

    @cached_property
    def deciding_rows(self) -> list[Row]:
        """The scores among which every command selects the run's best checkpoint."""
        return deciding_scores(self.run, self.run.stored_settings(), self.scores)

    @cached_property
    def final_steps(self) -> set[int]:
        """Every `train.steps` that the run has had. An extended run has several."""
        try:
            history = read_history(self.run)
        except (OSError, UserError):
            history = []
        return {self.config.train.steps, *(start["settings"]["train"]["steps"] for start in history)}

    @property
    def last_step(self) -> int:
        """The last step that the run has logged or saved."""
        return max(int(self.log["step"][-1]) if self.log else 0, self.metadata.step if self.metadata else 0)

    @property
    def is_unfinished(self) -> bool:
        return bool(self.log) and self.last_step < self.config.train.steps

    @property
    def trained_on(self) -> dict[str, Any]:
        """The checksum of each split of the run's data. It is empty if no checkpoint records them."""
        return self.metadata.recipe.get("data", {}) if self.metadata else {}

    def device_hours(self, step: float) -> float | None:
        """Return the hours up to a step, or None if the log does not reach it."""
        if not self.log or step > self.log["step"][-1]:
            return None
        steps, hours = self.log["step"], self.log["device_hours"]
        after = int(steps.searchsorted(float(step)))
        before = (steps[after - 1], hours[after - 1]) if after else (0.0, 0.0)
        return float(np.interp(step, [before[0], steps[after]], [before[1], hours[after]]))


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in their seed."""

    entries: list[Entry]

    @property
    def name(self) -> str:
        names = [entry.name for entry in self.entries]
        shared = os.path.commonprefix(names)  # noqa: RUF071
        return shared if len(names) == 1 else f"{shared}{{{','.join(name[len(shared) :] for name in names)}}}"


def read_groups(folders: Sequence[Path]) -> list[Group]:
    """Read the runs in the order given. Nothing is written to a run, so it may be live or read-only."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len(paths) < len(folders):
        warn("a run that is given twice counts once")
    runs = [Run(path) for path in paths]
    groups = [Group([_read(run, name, runs)]) for run, name in zip(runs, distinct_names(paths), strict=True)]
    # Runs of equal length are merged first, so that a short and a long experiment with the same seeds do not mix.
    return _merge_seeds(_merge_seeds(groups, require_equal_length=True), require_equal_length=False)


def _merge_seeds(groups: Sequence[Group], require_equal_length: bool) -> list[Group]:
    def are_seeds(first: Entry, second: Entry) -> bool:
        if require_equal_length and first.config.train.steps != second.config.train.steps:
            return False
        return find_seed_mismatch(first.identity, second.identity) is None

    merged: list[list[Entry]] = []
    for group in groups:
        for seeds in merged:
            if all(are_seeds(seed, entry) for seed in seeds for entry in group.entries):
                seeds += group.entries
                break
        else:
            merged.append(list(group.entries))
    return [Group(seeds) for seeds in merged]


def split_by_common_steps(groups: Sequence[Group], steps: Mapping[Entry, Collection[int]]) -> dict[Group, list[int]]:
    """Return the groups that can be pooled, each with the ascending steps that all of its runs have in `steps`.

    A run that `steps` lacks is omitted. A seed that has no step in common with the earlier ones starts another group.
    """
    common_steps: dict[Group, list[int]] = {}
    for group in groups:
        subgroups: list[tuple[list[Entry], set[int]]] = []
        for entry in (entry for entry in group.entries if entry in steps):
            for seeds, shared_steps in subgroups:
                if not shared_steps.isdisjoint(steps[entry]):
                    seeds.append(entry)
                    shared_steps.intersection_update(steps[entry])
                    break
            else:
                subgroups.append(([entry], set(steps[entry])))
        common_steps |= {Group(seeds): sorted(shared_steps) for seeds, shared_steps in subgroups}
    return common_steps


def describe_omitted_steps(group: Group, common_steps: Sequence[int], steps: Mapping[Entry, Collection[int]]) -> str:
    """Say which of the group's `steps` pooling omits. The result is empty if it omits none."""
    all_steps = set[int]().union(*(steps[entry] for entry in group.entries))
    if len(all_steps) == len(common_steps):
        return ""
    if all_steps.difference(common_steps) == {step for step in all_steps if step > common_steps[-1]}:
        return f"cut at step {common_steps[-1]:,}"
    return f"only {len(common_steps):,} of {len(all_steps):,} scored steps, up to step {common_steps[-1]:,}"


def _read(run: Run, name: str, all_runs: Sequence[Run]) -> Entry:
    def rows(records: Records, found: list[Row], *keys: str) -> list[Row]:
        needed = {"step", *keys}
        whole = all(row.keys() >= needed for row in found)
        require(whole, f"{records.path} has a row without step or {' or '.join(keys)}; mend or delete that line")
        return found

    require(run.exists(), f"{run.folder} is not a run; give folders that train.py or tools/convert.py import wrote")
    require(run.config.exists(), f"{run.folder} has not begun training; wait for its first step, or leave it out")
    scores = rows(run.evaluations, read_scores(run.evaluations), "protocol", "too_few_samples")
    logged = sorted(rows(run.metrics, run.metrics.read(), "device_hours"), key=lambda row: row["step"])
    log = {key: np.array([row.get(key) for row in logged], dtype=float) for key in _LOGGED} if logged else {}
    config, metadata = load_run_config(run), read_newest_metadata(run)
    identity = read_identity(run, config, metadata, all_runs)
    return Entry(
        name, run, replace(config, guidance=resolve_guidance(config, metadata)), scores, log, metadata, identity
    )
