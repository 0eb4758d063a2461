"""Taking up a run that has begun: where it goes on, what may not change, and what the user is told has changed."""

from dataclasses import replace
from pathlib import Path

from icfg.runtime.errors import UserError, require, warn
from icfg.runtime.nested import Settings, flattened
from icfg.runtime.sections import stored_form
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.lineage import read_lineage
from icfg.storage.run import Run
from icfg.training.branching import validate_branch
from icfg.training.history import History
from icfg.training.pruning import would_prune_a_permanent_checkpoint
from icfg.training.recipe import ORIGINS, Recipes, origin_changes


def resume_point(run: Run, settings: Settings, recipes: Recipes, flags: Settings) -> Checkpoint | None:
    """Return the newest whole checkpoint, if the run has begun. Refuses a config that cannot go on from there."""
    earlier = History(run).latest()
    _require_own_checkpoints(run, earlier)
    if not run.steps():
        run.require_checkpoints_in_place()
        return None
    checkpoint = run.newest(Checkpoint.verify)
    step, last_step = checkpoint.metadata.step, settings["train"]["steps"]
    require(
        "optimizer" in checkpoint.checksums,
        f"{run.folder} holds imported weights; to fine-tune them, give it as --init_from with another run_dir",
    )
    recipe = checkpoint.metadata.recipe
    changes = recipes.changes(recipe)
    can_branch = bool(changes)  # A branch cannot change where its parent started.
    for name in ORIGINS:
        changes += origin_changes(name, recipe, settings[name], earlier[name] if earlier else None, name in flags)
    if changes:
        raise UserError(
            f"{run.folder} was trained with other settings (was → now): {'; '.join(changes)}. "
            f"Give --resume {run.folder} alone to go on with the run's own, or choose another run_dir to start a new "
            f"run{_suggest_branch(run, checkpoint, recipes) if can_branch else ''}"
        )
    if last_step < step:
        raise UserError(
            f"{run.folder} has done {step:,} steps, but train.steps is {last_step:,}. Go on with --resume "
            f"{run.folder}, which takes the run's own settings, or raise train.steps"
            f"{_suggest_branch(run, checkpoint, recipes)}"
        )
    recipes.require_same_past_rates(checkpoint, run)
    require(
        checkpoint.is_resumable() or last_step == step,
        f"{checkpoint.path('optimizer')} is missing, so training cannot go on from step {step:,}. Restore it, or "
        f"start a new run from these weights with --init_from {checkpoint.folder} and another run_dir",
    )
    checkpoint.metadata = replace(checkpoint.metadata, training_sets=read_lineage(checkpoint))
    return checkpoint


def take_over(run: Run, step: int, settings: Settings, flags: Settings) -> None:
    """Make `step` the end of the run and `settings` its settings. It is a trainer's first change to the run's files."""
    history = History(run)
    if (inferred := history.inferred()) and would_prune_a_permanent_checkpoint(run, inferred):
        history.infer_that_all_were_kept()  # The user has lowered train.keep in config.yaml since the last start.
    earlier, saved = history.latest(), run.last_saved()
    if saved is not None and saved > step and saved not in run.steps():
        warn(f"{run.checkpoint_folder(saved)} is gone, so the run goes back to step {step:,}; later rows are set aside")
    if _original_of(run, earlier):
        run.take_new_id()  # Otherwise a tracker would log both into one run.
    if earlier is not None:
        _announce_changes(run, earlier, settings, flags)
    run.record_inode()
    history.record(step, settings, flags)
    run.rewind(step)
    run.write_config(settings)


def _suggest_branch(run: Run, newest: Checkpoint, recipes: Recipes) -> str:
    """Return a sentence that names --branch_from, or an empty string if a branch would refuse the config too."""
    config, checkpoint, step_flag = recipes.config, newest, ""
    try:
        if config.train.steps < newest.metadata.step:
            earlier_steps = [step for step in run.steps() if step < config.train.steps]
            if not earlier_steps:
                return ""
            checkpoint = run.checkpoint(earlier_steps[-1])
        elif config.train.steps == newest.metadata.step:
            min_steps = newest.metadata.step + max(1, config.optimizer.decay_steps)
            config = replace(config, train=replace(config.train, steps=min_steps))
            step_flag = f" and --train.steps of at least {min_steps}"
        validate_branch(checkpoint, config, recipes)
    except UserError:
        return ""
    has_same_clip = recipes.dataset.manifest.fingerprints["clip"] == checkpoint.metadata.recipe["encoders"]["clip"]
    if not (checkpoint.is_resumable() and has_same_clip):
        return ""
    return (
        f". To continue from step {checkpoint.metadata.step:,} with the new settings, give --branch_from "
        f"{checkpoint.folder} without --resume, with a new --run_dir{step_flag}"
    )


def _require_own_checkpoints(run: Run, earlier: Settings | None) -> None:
    """A copy of a run whose checkpoints/ is a link would write to the original's checkpoints, and prune them."""
    original = _original_of(run, earlier)
    if original is not None and run.checkpoints.resolve() == original.checkpoints.resolve():
        raise UserError(
            f"{run.folder} is a copy of {original.folder}, and a link gives both the same checkpoints/; "
            "copy those too, as `cp -aL` does"
        )
    linked = not run.checkpoints.resolve().is_relative_to(run.folder.resolve())
    require(
        not (linked and run.may_be_a_copy()),
        f"{run.folder} seems to be a copy, and a link may give it the same checkpoints/ as its original; copy those "
        f"too, as `cp -aL` does. If it was only moved, write its new place as run_dir in {run.config}",
    )


def _original_of(run: Run, earlier: Settings | None) -> Run | None:
    """Return the run that this one is a copy of, if that is still in its place."""
    if earlier is None:
        return None
    other = Run(Path(earlier["run_dir"]))
    try:
        return other if other.id == run.id and not other.folder.samefile(run.folder) else None
    except (OSError, ValueError):  # Nothing is there, or not a run that can be read.
        return None


def _announce_changes(run: Run, earlier: Settings, settings: Settings, flags: Settings) -> None:
    """Print the settings that differ from the last start's, and warn of those that no flag asks for."""
    earlier, now = flattened(earlier), flattened(settings)
    by_flags = flattened(stored_form(flags))
    asked: list[str] = []
    unasked: list[str] = []
    for name, value in now.items():
        if name != "run_dir" and name in earlier and earlier[name] != value:
            (asked if name in by_flags else unasked).append(f"{name}: {earlier[name]} → {value}")
    if asked:
        print(f"flags change the settings of {run.folder}: {'; '.join(asked)}")
    if unasked:
        warn(f"the config changes the settings of {run.folder}, with no flag that asks for it: {'; '.join(unasked)}")
    keep = now["train.keep"]
    if keep and keep != earlier["train.keep"] and "train.keep" not in by_flags:
        print(f"the checkpoints that earlier settings kept stay; the flag --train.keep {keep} prunes them")
