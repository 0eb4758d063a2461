"""Turns the setting that a grid varies into its columns. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from icfg.runtime.errors import UserError, require
from icfg.runtime.nested import Settings, merged
from icfg.runtime.paths import distinct_names
from icfg.storage.run import Run
from icfg.storage.search import check_weights, find_weights
from icfg.storage.steps import resolve_step, select_weights
from icfg.training.config_files import config_flags, parse_settings

MAX_COLUMNS = 16
DEFAULT_SEEDS = 4
DEFAULT_STEPS = 8
SETTINGS_IN_WORDS = "seed, step, weights, or a setting of guidance or the sampler, such as guidance.w"


@dataclass(frozen=True)
class Column:
    """How the images of one column are generated."""

    label: str
    checkpoint: str
    weights: str | None
    seeds: tuple[int, ...]  # There is one for each prompt.
    changes: Settings  # To the checkpoint's own guidance and sampler.


def plan_columns(shared: Column, checkpoints: Sequence[str], step: str, across: Sequence[str]) -> list[Column]:
    """Return the columns, which differ from `shared` in one thing.

    That is the checkpoint if there are several. Otherwise `across` holds the name of a setting, and its values.
    """
    require(max(len(checkpoints), len(across) - 1) <= MAX_COLUMNS, f"a grid has up to {MAX_COLUMNS} columns")
    setting, *values = across or ["seed"]
    if len(checkpoints) > 1:
        require(not across, "several checkpoints already go across the grid; give one, or leave out --across")
        columns = _across_checkpoints(shared, checkpoints, step)
    elif setting == "step":
        require(step == "last", "this grid varies the step, so leave out --step")
        columns = _across_steps(shared, checkpoints[0], values)
    else:
        columns = _across_setting(shared, setting, values)
        weights_names = dict.fromkeys(column.weights for column in columns)
        selections = {weights: select_weights(checkpoints[0], step, weights) for weights in weights_names}
        checkpoint = selections[columns[0].weights][0]  # A live run's best step may change between two selections.
        columns = [replace(column, checkpoint=checkpoint, weights=selections[column.weights][1]) for column in columns]
    for checkpoint, weights in dict.fromkeys((column.checkpoint, column.weights) for column in columns):
        check_weights(checkpoint, weights)
    return columns


def _across_checkpoints(shared: Column, checkpoints: Sequence[str], step: str) -> list[Column]:
    places = [Path(*(part for part in Path(name).resolve().parts if part != "checkpoints")) for name in checkpoints]
    require(len(set(places)) == len(places), "a checkpoint is given twice")
    names = distinct_names(places)
    selections = [select_weights(checkpoint, step, shared.weights) for checkpoint in checkpoints]
    return [
        replace(shared, label=name, checkpoint=checkpoint, weights=weights)
        for name, (checkpoint, weights) in zip(names, selections, strict=True)
    ]


def _across_steps(shared: Column, name: str, values: Sequence[str]) -> list[Column]:
    """Without values, take evenly spaced checkpoints from the first to the last."""
    run = find_weights(name).place
    if not isinstance(run, Run):
        raise UserError(f"{name} is not a run, so it has no steps to go across; name the run")
    saved = run.steps()
    default_steps = sorted({saved[round(i * (len(saved) - 1) / (DEFAULT_STEPS - 1))] for i in range(DEFAULT_STEPS)})
    selections = [resolve_step(run, value, shared.weights) for value in values or map(str, default_steps)]
    return [
        replace(shared, label=f"step {step:,}", checkpoint=str(run.checkpoint_folder(step)), weights=weights)
        for step, weights in selections
    ]


def _across_setting(shared: Column, setting: str, values: Sequence[str]) -> list[Column]:
    if setting == "seed":
        require(all(value.isdecimal() for value in values), "a seed must be a whole number, and not negative")
        seeds = [int(value) for value in values] or range(shared.seeds[0], shared.seeds[0] + DEFAULT_SEEDS)
        return [replace(shared, label=f"seed {seed}", seeds=(seed,) * len(shared.seeds)) for seed in seeds]

    section, _, key = setting.partition(".")
    is_sampling = section in ("guidance", "sampler") and any(flag.name == setting for flag in config_flags())
    require(is_sampling or setting == "weights", f"--across takes {SETTINGS_IN_WORDS}, and not {setting[:40]!r}")
    require(values, f"--across {setting} needs its values after it, with spaces between them")
    is_also_fixed = key in shared.changes.get(section, {}) if is_sampling else shared.weights
    require(not is_also_fixed, f"this grid varies {setting}, so leave out --{setting}")
    if setting == "weights":
        return [replace(shared, label=value, weights=value) for value in values]

    columns = []
    for value in values:
        change = parse_settings({section: {key: value}}, f"--across {setting} {value}")
        columns.append(replace(shared, label=f"{key} = {value}", changes=merged(shared.changes, change)))
    return columns
