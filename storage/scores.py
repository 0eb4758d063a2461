"""Reading rows of scores. A row says which way each metric is better, so none of this needs a plugin or torch."""

import math
from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from icfg.runtime.errors import require
from icfg.runtime.files import digest
from icfg.runtime.nested import Settings, merged
from icfg.storage.guidance_migration import migrate_guidance
from icfg.storage.own_protocol import find_own_protocol
from icfg.storage.protocol_settings import add_checkpoint_settings
from icfg.storage.protocols import get_sampling_defaults, list_protocol_differences, select_scoring_settings
from icfg.storage.records import Records, Row
from icfg.storage.run import Run


class MetricInfo(NamedTuple):
    """How to present a metric."""

    label: str
    lower_is_better: bool


# Rows from before version 0.4 do not describe their metrics. These were the only ones then.
_FIRST_METRICS = {
    "fid": MetricInfo("FID", True),
    "kid": MetricInfo("KID", True),
    "fd_dinov2": MetricInfo("FD-DINOv2", True),
    "fd_pixels": MetricInfo("FD-pixels", True),
    "clip_score": MetricInfo("CLIP score", False),
    "accuracy": MetricInfo("accuracy", False),
}


def read_scores(records: Records) -> list[Row]:
    """Read rows of scores. A setting of guidance or the sampler that a row's protocol predates takes its default."""
    defaults = get_sampling_defaults()
    rows = records.read()
    for row in rows:
        if "protocol" in row:
            row["protocol"] = merged(defaults, row["protocol"])
    return rows


def metric_info(row: Row, name: str) -> MetricInfo:
    """Return what the row says of a metric."""
    if name in row.get("metric_info", {}):
        return MetricInfo(**row["metric_info"][name])
    require(name in _FIRST_METRICS, f"a row of scores does not say whether a lower {name} is better")
    return _FIRST_METRICS[name]


def best(rows: list[Row]) -> Row:
    """Return the best of some rows of one protocol, by its first metric. Of equal scores, the earliest step wins."""
    name = rows[0]["protocol"]["metrics"][0]
    sign = 1 if metric_info(rows[-1], name).lower_is_better else -1
    return min(rows, key=lambda row: (sign * row[name] if _is_finite(row[name]) else math.inf, row["step"]))


def read_run_scores(run: Run) -> list[Row]:
    """Return the rows of the run's evaluations.jsonl, each of which has a step and a protocol."""
    rows = read_scores(run.evaluations)
    is_valid = all(row.keys() >= {"step", "protocol"} for row in rows)
    require(is_valid, f"{run.evaluations.path} has a row without step or protocol; mend or delete that line")
    return rows


def group_by_protocol(rows: list[Row]) -> list[list[Row]]:
    """Return the rows of each protocol, in the order in which the protocols were first used."""
    grouped = defaultdict(list)
    for row in rows:
        grouped[digest(row["protocol"])].append(row)
    return list(grouped.values())


def scores_by_protocol(run: Run) -> list[list[Row]]:
    """Return the run's rows of each protocol, in the order in which the protocols were first used."""
    return group_by_protocol(read_run_scores(run))


def add_own_protocol(settings: Settings, run: Run, scores: list[Row] | None = None) -> Settings:
    """Return `settings` with the `own_protocol` that `is_own_score` requires. `scores` are the run's rows, if read."""
    settings = add_checkpoint_settings(migrate_guidance(settings, run), run)
    scores = read_run_scores(run) if scores is None else scores
    return settings | {"own_protocol": find_own_protocol(run, settings, read_scores(run.protocols), scores)}


def is_own_score(row: Row, settings: Settings) -> bool:
    """Return whether a row's first metric is under the run's own protocol. `settings` are from `add_own_protocol`."""
    own_protocol = settings["own_protocol"]
    return own_protocol is not None and not list_protocol_differences(own_protocol, row["protocol"])


def record_protocol(run: Run, settings: Settings, protocol: Row, is_trainer: bool = False) -> None:
    """Record that a job's `settings` resolve to `protocol`, before its first score. See `find_own_protocol`."""
    entry = {"settings": select_scoring_settings(settings), "is_trainer": is_trainer, "protocol": protocol}
    entries = read_scores(run.protocols)
    if is_trainer:
        is_needed = [other for other in entries if other["is_trainer"]][-1:] != [entry]
    elif same_protocol := [other for other in entries if other["protocol"] == protocol]:
        is_needed = all(other["settings"] != entry["settings"] for other in same_protocol)
    else:  # An entry would attribute the scores that predate protocols.jsonl to this job's settings.
        is_needed = all(row["protocol"] != protocol for row in read_run_scores(run))
    if is_needed:
        run.protocols.append(entry)


def deciding_scores(run: Run, settings: Settings, scores: list[Row] | None = None) -> list[Row]:
    """Return the rows that decide which checkpoint is the run's best, one for each step. See `rank_checkpoints`."""
    return rank_checkpoints(run, settings, scores).rows


class Ranking(NamedTuple):
    """The scores that compete for a run's best checkpoint."""

    rows: list[Row]  # One for each step. Their protocols differ at most in the metrics after the first.
    is_own_protocol: bool
    other_protocols: list[Row]  # The protocols that compete, if the run has no score under its own.

    @property
    def best_row(self) -> Row | None:
        """The score whose `step` and `protocol["weights"]` are the run's best weights."""
        return best(self.rows) if self.rows else None


def rank_checkpoints(run: Run, settings: Settings, scores: list[Row] | None = None) -> Ranking:
    """Select the scores under the protocol of the run's `settings`. Every command takes "best" from this function.

    If there are none, the scores of another protocol are selected only if it is the only one, final scores aside.
    `scores` are the run's rows, if the caller has read them.
    """
    scores = read_run_scores(run) if scores is None else scores
    settings = add_own_protocol(settings, run, scores)
    groups = group_by_protocol(select_valid_scores(run, scores))
    selected = [rows for rows in groups if is_own_score(rows[0], settings)]
    is_own_protocol = bool(selected)
    other_protocols: list[Row] = []
    if not is_own_protocol:
        selected = [rows for rows in groups if not _are_final_scores(rows, groups, get_final_step(run))]
        for protocol in (rows[0]["protocol"] for rows in selected):
            if all(list_protocol_differences(other, protocol) for other in other_protocols):
                other_protocols.append(protocol)
    rows_by_step = defaultdict(list)
    for row in chain.from_iterable(selected if len(other_protocols) <= 1 else []):
        rows_by_step[row["step"]].append(row)
    return Ranking([best(rows_by_step[step]) for step in sorted(rows_by_step)], is_own_protocol, other_protocols)


def select_valid_scores(run: Run, scores: list[Row]) -> list[Row]:
    """Drop the rows whose first metric is not finite, and those of steps that a rewind has discarded."""
    last_step = max([run.last_saved() or 0, *run.steps()])
    return [row for row in scores if row["step"] <= last_step and _is_finite(row.get(row["protocol"]["metrics"][0]))]


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _are_final_scores(rows: list[Row], groups: list[list[Row]], final_step: int | None) -> bool:
    is_final_step = all(row["step"] == final_step for row in rows)
    return is_final_step and any(_has_only_more_samples(rows[0]["protocol"], other[0]["protocol"]) for other in groups)


def _has_only_more_samples(protocol: Row, curve_protocol: Row) -> bool:
    sample_count = curve_protocol["samples"]
    return protocol["samples"] > sample_count and protocol | {"samples": sample_count} == curve_protocol


def get_final_step(run: Run) -> int | None:
    """Return the step of the final score: `train.steps`, or 0 for imported weights that record no step."""
    return 0 if run.steps() == [0] else run.stored_setting("train", "steps")


def find_final_score(run: Run, curve_protocol: Row) -> Row | None:
    """Return the score of the run's last step that differs from `curve_protocol` only by having more samples.

    Among several, it is the one with the most samples.
    """
    final_step = get_final_step(run)
    candidates = [
        row
        for row in read_run_scores(run)
        if row["step"] == final_step and _has_only_more_samples(row["protocol"], curve_protocol)
    ]
    return max(candidates, key=lambda row: row["protocol"]["samples"], default=None)


def format_score(row: Row, name: str) -> str:
    """Return one score of a row with its metric's name, as in "fid 7.92"."""
    if f"{name}_by_chance" in row:
        return f"{name} {row[name]:.1%} (chance {row[f'{name}_by_chance']:.1%})"
    return f"{name} {row[name]:.4g}{too_few_mark(row, name)}"


def summary_line(row: Row) -> str:
    return "  ".join([f"step {row['step']:>7}", *(format_score(row, name) for name in row["protocol"]["metrics"])])


def format_final_score(row: Row) -> str:
    return f"{summary_line(row)}  (final score, {row['protocol']['samples']:,} samples)"


def too_few_mark(row: Row, name: str) -> str:
    return " (too few samples)" if name in row["too_few_samples"] else ""
