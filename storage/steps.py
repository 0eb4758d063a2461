"""Choosing one of a run's checkpoints: the last, the best, or that of a given step. Nothing here imports torch."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from icfg.runtime.errors import DamagedError, UserError, is_first_process, require, warn_for_all
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.ema_sources import has_scored_weights
from icfg.storage.protocols import list_protocol_differences
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.scores import (
    Ranking,
    add_own_protocol,
    best,
    format_score,
    rank_checkpoints,
    read_run_scores,
    summary_line,
)
from icfg.storage.search import find_weights
from icfg.storage.weight_names import is_same_weights, posthoc_width

Name = TypeVar("Name", bound=str | Path)
STEPS_LISTED = 12  # An error lists no more of a run's steps than this.
MAX_LISTED_DIFFERENCES = 3


def select_weights(name: Name, step: int | str, weights: str | None) -> tuple[Name | str, str | None]:
    """Return the arguments with which `load_weights` finds `step` of the run `name`.

    For "best", a `weights` of None becomes the name of the weights that were scored. "last" leaves any name as it is,
    because loading a run takes its newest whole checkpoint.
    """
    if step == "last":
        if weights is not None and posthoc_width(weights) is not None:
            found = find_weights(name, weights)
            if run := found.run():
                number = found.place.metadata.step if isinstance(found.place, Checkpoint) else run.steps()[-1]
                _warn_if_not_scored_weights(run, number, weights)
        return name, weights
    location = find_weights(name).place
    if not isinstance(location, Run):
        raise UserError(f"{name} is not a run, so it has no steps to choose from; name the run, or leave out the step")
    number, weights = resolve_step(location, step, weights)
    return str(location.checkpoint_folder(number)), weights


def resolve_step(run: Run, step: int | str, weights: str | None) -> tuple[int, str | None]:
    """Return the number of `step`, and `weights`. For "best", None becomes the name of the weights that were scored."""
    steps = run.steps()
    require(steps, f"{run.folder} has no checkpoint yet")
    if step == "best":
        return _resolve_best(run, weights)
    number = steps[-1] if step == "last" else _parse(str(step))
    _require_checkpoint(run, number, steps)
    _warn_if_not_scored_weights(run, number, weights)
    return number, weights


def format_best(run: Run, ranking: Ranking) -> str:
    """Return a line with the best step, score and weights of a ranking that has rows."""
    row = ranking.best_row
    assert row is not None
    protocol = row["protocol"]
    return (
        f"the best step of {run.folder}, among {len(ranking.rows):,} scored, is {row['step']:,}: "
        f"{format_score(row, protocol['metrics'][0])}, from {protocol['samples']:,} samples of the "
        f"{protocol['weights']} weights"
    )


def format_score_table(run: Run, rows: list[Row]) -> str:
    """Return a line for each of one protocol's `rows`. Only the run's best checkpoint is marked as "(best)"."""
    settings = add_own_protocol(run.stored_settings(), run)
    ranking = rank_checkpoints(run, settings)
    is_deciding = bool(ranking.rows) and not list_protocol_differences(ranking.rows[0]["protocol"], rows[0]["protocol"])
    best_step = best(ranking.rows if is_deciding else rows)["step"]
    mark = "  (best)" if is_deciding else "  (best of this protocol)"
    lines = [summary_line(row) + (mark if row["step"] == best_step else "") for row in rows]
    if not is_deciding and (own_protocol := settings["own_protocol"]):
        difference = "; ".join(list_protocol_differences(own_protocol, rows[0]["protocol"])[:MAX_LISTED_DIFFERENCES])
        lines.append(f"These scores do not decide --step best (the run's own protocol → this one): {difference}")
    return "\n".join(lines)


def _require_checkpoint(run: Run, number: int, steps: list[int]) -> None:
    nearest = sorted(sorted(steps, key=lambda each: abs(each - number))[:STEPS_LISTED])
    others = "it has" if len(nearest) == len(steps) else f"the nearest of its {len(steps):,} are"
    listed = ", ".join(map(str, nearest))
    require(number in steps, f"{run.folder} has no checkpoint of step {number}; {others} {listed}")


def _parse(typed: str) -> int:
    """Read a step as commands print it and as people type it: 50000, 50,000 or 50_000."""
    is_number = re.fullmatch(r"[0-9]{1,12}|[0-9]{1,3}([,_][0-9]{3}){1,3}", typed)
    require(is_number, f"a step is a whole number, best or last, and not {typed[:40]!r}")
    return int(re.sub("[,_]", "", typed))


def _resolve_best(run: Run, weights: str | None) -> tuple[int, str]:
    ranking = rank_checkpoints(run, run.stored_settings())
    row = _require_best_row(run, ranking)
    step, scored_weights = row["step"], row["protocol"]["weights"]
    if is_first_process():
        print(format_best(run, ranking))
    if not ranking.is_own_protocol:
        warn_for_all(f"{run.folder} has no score under its own settings, so its only other protocol decides")
    _require_checkpoint(run, step, run.steps())
    if weights is not None and not is_same_weights(weights, scored_weights):
        warn_for_all(f"using the {weights} weights of step {step:,} as requested; that score is of {scored_weights}")
        return step, weights
    require(
        has_scored_weights(run, row),
        f"the {scored_weights} weights that were scored at step {step:,} of {run.folder} may not be reproducible, "
        f"because earlier checkpoints were deleted; --step {step} with the weights {scored_weights} reconstructs an "
        "EMA of that width from the remaining ones, to which the score may not apply",
    )
    return step, scored_weights


def _require_best_row(run: Run, ranking: Ranking) -> Row:
    if len(ranking.other_protocols) > 1:
        difference = "; ".join(list_protocol_differences(*ranking.other_protocols[:2])[:MAX_LISTED_DIFFERENCES])
        raise UserError(
            f"{run.folder} has no score under its own settings, and scores of {len(ranking.other_protocols)} other "
            f"protocols ({difference}), so no checkpoint is the best; run tools/evaluate.py on it without settings, "
            "or give the step as a number"
        )
    if ranking.best_row is None:
        raise UserError(
            f"{run.folder} has no score yet, so none of its checkpoints is the best; tools/evaluate.py scores it"
        )
    return ranking.best_row


def _warn_if_not_scored_weights(run: Run, step: int, weights: str | None) -> None:
    if weights is None or posthoc_width(weights) is None:
        return
    rows = [row for row in read_run_scores(run) if row["step"] == step]
    rows = [row for row in rows if is_same_weights(row["protocol"]["weights"], weights)]
    with suppress(DamagedError):  # Loading the weights reports it.
        if not all(has_scored_weights(run, row) for row in rows):
            warn_for_all(
                f"the {weights} weights of step {step:,} are reconstructed from the checkpoints that remain in "
                f"{run.folder}; earlier ones were deleted, so these weights may differ from those that were scored"
            )
