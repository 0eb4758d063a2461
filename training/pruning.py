"""Deleting the checkpoints that no setting of the run, present or earlier, asks to keep."""

import math
from collections import defaultdict
from contextlib import suppress

from icfg.runtime.errors import DamagedError, UserError, describe, warn
from icfg.runtime.nested import Settings
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.ema_sources import EmaSources, is_reconstruction_stored, list_pins
from icfg.storage.posthoc_ema import pin_sources, store_reconstruction
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.scores import (
    add_own_protocol,
    best,
    group_by_protocol,
    is_own_score,
    read_run_scores,
    select_valid_scores,
)
from icfg.storage.weight_names import posthoc_width
from icfg.training.history import History


def prune(run: Run, settings: Settings) -> None:
    """Delete what is neither recent, nor the best of any protocol, nor permanent and kept or awaiting its score.

    The checkpoint before the newest stays, in case the newest is found damaged, unless `keep` is 1. The scored post-hoc
    EMAs of the remaining checkpoints are stored before any of their sources is deleted.
    """
    scores = run.evaluations.read_bytes()
    prunable_steps = _unwanted(run, settings, History(run).earlier())
    if not prunable_steps:
        return
    # Only permanent checkpoints are sources of a post-hoc EMA.
    first_source_step = min((step for step in prunable_steps if prunable_steps[step]), default=math.inf)
    with run.lock_ema_sources():
        scored_widths = _list_scored_widths(run)
        pins: list[tuple[Checkpoint, EmaSources]] = []
        required_steps: set[int] = set()
        # A post-hoc EMA depends only on earlier steps, so descending order visits it before its sources.
        for step in reversed(run.steps()):
            if step in prunable_steps:
                for checkpoint, pin in pins:
                    if step in pin.steps and step not in required_steps and not _try_store(checkpoint, pin.width):
                        required_steps.update(pin.steps)
                if step not in required_steps:
                    run.remove(step, scores)
            if step > first_source_step and run.checkpoint_folder(step).exists():
                pins += _pin_scored_weights(run, step, scored_widths[step])


def _list_scored_widths(run: Run) -> dict[int, set[float]]:
    widths = defaultdict(set)
    for row in read_run_scores(run):
        if width := posthoc_width(row["protocol"]["weights"]):
            widths[row["step"]].add(width)
    return widths


def _pin_scored_weights(run: Run, step: int, widths: set[float]) -> list[tuple[Checkpoint, EmaSources]]:
    """Return the pinned post-hoc EMAs of `step`. `widths` that were scored without a pin get one."""
    with suppress(DamagedError):
        checkpoint = run.checkpoint(step)
        for width in widths:
            with suppress(UserError):  # The remaining checkpoints no longer fit this width.
                pin_sources(run, checkpoint, width)
        return [(checkpoint, pin) for pin in list_pins(checkpoint.folder)]
    return []


def _try_store(checkpoint: Checkpoint, width: float) -> bool:
    """Store a pinned post-hoc EMA, unless it is stored already. Returns False, with a warning, if that fails."""
    try:
        if not is_reconstruction_stored(checkpoint.folder, width):
            store_reconstruction(checkpoint, width)
    except (UserError, OSError) as error:
        warn(f"the sources of the ema-{width} weights of {checkpoint.folder} were not pruned: {describe(error)}")
        return False
    return True


def would_prune_a_permanent_checkpoint(run: Run, settings: Settings) -> bool:
    return any(_unwanted(run, settings, []).values())


def _unwanted(run: Run, settings: Settings, earlier: list[tuple[int, Settings]]) -> dict[int, bool]:
    """Return the steps that may go, each with whether its checkpoint is permanent."""
    is_permanent = {}
    for step in run.steps():
        try:
            is_permanent[step] = run.checkpoint(step).metadata.permanent
        except DamagedError:
            continue  # It is not known to be ours.
    scores = read_run_scores(run)
    protocols = group_by_protocol(scores)
    settings = add_own_protocol(settings, run, scores)
    earlier = [(last_step, add_own_protocol(their_settings, run, scores)) for last_step, their_settings in earlier]
    keep, watched = settings["train"]["keep"], run.is_watched()
    permanent_steps = [step for step in is_permanent if is_permanent[step]]
    protected = {
        *_newest(list(is_permanent), 1 if keep == 1 else 2),
        *_newest(permanent_steps, keep),
        *_awaiting_a_score(permanent_steps, settings, protocols, watched),
        *(best(rows)["step"] for rows in group_by_protocol(select_valid_scores(run, scores))),
        settings["train"]["steps"] - settings["optimizer"]["decay_steps"],  # A longer run must branch from here.
    }
    for last_step, their_settings in earlier:
        theirs, their_keep = [step for step in permanent_steps if step <= last_step], their_settings["train"]["keep"]
        if (their_keep or math.inf) > (keep or math.inf):
            protected.update(_newest(theirs, their_keep))
        protected.update(_awaiting_a_score(theirs, their_settings, protocols, watched))
    return {step: is_permanent[step] for step in is_permanent.keys() - protected}


def _newest(steps: list[int], keep: int | None) -> list[int]:
    return steps[-keep:] if keep else steps


def _awaiting_a_score(steps: list[int], settings: Settings, protocols: list[list[Row]], watched: bool) -> list[int]:
    """Return those of `steps` that lack the score which `settings` ask for. `protocols` holds each one's rows."""
    if not settings["evaluation"]["metrics"]:
        return []
    scored = {row["step"] for rows in protocols if is_own_score(rows[0], settings) for row in rows}
    every = 1 if watched else settings["evaluation"]["every"] or 1
    return [step for step in steps if step % every == 0 and step not in scored]
