"""Compare groups of runs that were scored under the same protocol, and give each difference an interval."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from icfg.experiments.report.intervals import jackknife_half_width, paired_interval
from icfg.experiments.report.runs import Entry, Group, split_by_common_steps
from icfg.storage.records import Row

# This holds the scores of one metric under one protocol, by run and then by step.
Scores = Mapping[Entry, Mapping[int, Row]]
# This holds the scores of one group at one step.
RowsBySeed = dict[int, Row]

COLUMNS = ["run", "step", "difference", "95% from", "95% to", "method"]
METHODS = (
    "A group is compared only at steps at which all its seeds have a score. "
    "Where both sides have two or more seeds in common, the interval is a paired t interval over those "
    "seeds. It covers training noise, on this one set of prompts and noise. Otherwise it comes from paired resampling "
    "of the generated images, a delete-a-group jackknife. Resampling covers sampling noise only, not training noise: "
    "another seed may reverse such a difference. Each interval stands alone, with no correction for their number."
)


class Difference(NamedTuple):
    """A group's score minus the baseline's, with the ends of its 95% interval and the method that gave them."""

    step: int | str
    mean: float
    low: float | None
    high: float | None
    method: str


def compare(group: Group, baseline: Group, scores: Scores, metric: str) -> Iterator[Difference]:
    """Yield the difference at each step at which every run of both groups has a score.

    The groups may have no step in common, as with imported weights. Then their last steps are compared.
    """
    ours = _rows_by_step(group, scores)
    theirs = _rows_by_step(baseline, scores)
    shared_steps = sorted(ours.keys() & theirs.keys())
    for step in shared_steps:
        yield _difference(step, ours[step], theirs[step], metric)
    if not shared_steps:
        our_step, their_step = max(ours), max(theirs)
        steps = f"{our_step:,} against {their_step:,}"
        yield _difference(steps, ours[our_step], theirs[their_step], metric)


def _rows_by_step(group: Group, scores: Scores) -> dict[int, RowsBySeed]:
    ((_, common_steps),) = split_by_common_steps([group], scores).items()
    return {step: {entry.identity.seed: scores[entry][step] for entry in group.entries} for step in common_steps}


def _difference(step: int | str, ours: RowsBySeed, theirs: RowsBySeed, metric: str) -> Difference:
    shared_seeds = sorted(ours.keys() & theirs.keys())
    if len(shared_seeds) > 1:
        mean, half_width = paired_interval([ours[seed][metric] - theirs[seed][metric] for seed in shared_seeds])
        return Difference(step, mean, mean - half_width, mean + half_width, f"paired t over {len(shared_seeds)} seeds")

    # If the groups share one seed, only that seed counts. If they share none, each group is averaged over its seeds.
    our_rows = [ours[seed] for seed in shared_seeds or ours]
    their_rows = [theirs[seed] for seed in shared_seeds or theirs]
    mean = _mean_score(our_rows, metric) - _mean_score(their_rows, metric)
    our_jackknife = _mean_jackknife(our_rows, metric)
    their_jackknife = _mean_jackknife(their_rows, metric)
    if our_jackknife is None or their_jackknife is None:
        return Difference(step, mean, None, None, "no interval: no resampled scores")
    half_width = jackknife_half_width((our_jackknife - their_jackknife).tolist())
    return Difference(step, mean, mean - half_width, mean + half_width, "paired resampling")


def _mean_score(rows: list[Row], metric: str) -> float:
    return float(np.mean([row[metric] for row in rows]))


def _mean_jackknife(rows: list[Row], metric: str) -> np.ndarray | None:
    """Average the rows' jackknife scores, which each leave out one group of images. Return None if a row has none."""
    jackknives = [row.get("jackknife", {}).get(metric) for row in rows]
    if not all(jackknives):
        return None
    return np.mean(jackknives, axis=0)
