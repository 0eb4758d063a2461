"""A run's recipe: all that decides its weights after n steps. It is stored in each checkpoint, and may not change."""

from pathlib import Path
from typing import Any

from icfg.runtime.errors import UserError, require, warn
from icfg.runtime.nested import differences, merged
from icfg.runtime.sections import settings_that_count
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.locate import Loaded
from icfg.storage.run import Run
from icfg.storage.search import find_weights
from icfg.training.config import Config
from icfg.training.preparation import TrainingData

Recipe = dict[str, Any]
ORIGINS = ("init_from", "branch_from")


class Recipes:
    """Gives the recipe of a config on its data, and compares a stored recipe with that."""

    def __init__(self, config: Config, data: TrainingData) -> None:
        self.config, self.dataset, self._data = config, data.dataset, data

    def current(self, origins: Recipe) -> Recipe:
        """Return the recipe. Data, encoders and initial weights are known by their content, since they may move.

        `origins` holds what `origin_of` gave for `init_from` or `branch_from`. A stored recipe holds that too.
        """
        config, manifest = self.config, self.dataset.manifest
        splits = {name: split.content for name, split in manifest.splits.items()}
        contents: Recipe = {"encoders": manifest.fingerprints, "data": {"resolution": manifest.resolution, **splits}}
        if self._data.features:
            contents["features"] = {name: arrays.fingerprint for name, arrays in self._data.features.items()}
        if config.optimizer.decay_steps:
            last_step = config.train.steps
            contents["decay"] = {"after": last_step - config.optimizer.decay_steps, "until": last_step}
        return merged(settings_that_count(config), contents) | {name: origins.get(name) for name in ORIGINS}

    def completed(self, stored: Recipe) -> Recipe:
        """Fill in the settings that a stored recipe predates. They had their defaults."""
        return merged(settings_that_count(self.config, defaults=True), stored)

    def changes(self, stored: Recipe) -> list[str]:
        """Say how the config departs from `stored`, apart from its origin and its decay."""
        return differences(self.completed(stored) | {"decay": None}, self.current(stored) | {"decay": None})

    def require_same_past_rates(self, checkpoint: Checkpoint, run: Run) -> None:
        """Refuse a length or a decay under which the steps so far would have had other learning rates."""
        stored, step = checkpoint.metadata.recipe, checkpoint.metadata.step
        current = self.current(stored)
        if stored.get("decay") == current.get("decay"):
            return
        if decay_has_begun(stored, step):
            after, until = stored["decay"]["after"], stored["decay"]["until"]
            source = run.checkpoint_folder(after) if after in run.steps() else "CHECKPOINT"
            raise UserError(
                f"the learning rate of {run.folder} has been decaying since step {after:,}, so train.steps "
                f"must stay {until:,} and optimizer.decay_steps {until - after:,}. For another length, give "
                f"--branch_from {source} and another --run_dir"
            )
        require(
            not decay_has_begun(current, step),
            f"{run.folder} has done {step:,} steps without decay, so optimizer.decay_steps can be at most "
            f"{self.config.train.steps - step:,}; raise train.steps, or use --branch_from with an earlier checkpoint",
        )


def decay_has_begun(recipe: Recipe, step: int) -> bool:
    return "decay" in recipe and step > recipe["decay"]["after"]


def examples_before(recipe: Recipe, step: int) -> int:
    """Count the examples of the steps before `step`. In a branch, the first of those had their parent's batch size."""
    origin = recipe.get("branch_from") or {"step": 0, "examples": 0}
    return origin["examples"] + (step - 1 - origin["step"]) * recipe["train"]["batch_size"]


def origin_of(name: str, given: Loaded) -> dict[str, Any]:
    """Return what identifies the initial weights. A run's newest weights change, so a run is also known by its id."""
    place, _ = find_weights(name)
    return {"checksum": given.checksum, "run": place.id if isinstance(place, Run) else None}


def origin_changes(
    setting: str, stored: Recipe, name: str | None, earlier_name: str | None, by_flag: bool
) -> list[str]:
    """Say how the weights `name` depart from those that a run began from, when it last knew them as `earlier_name`.

    `setting` is one of ORIGINS. A run that has begun does not need those weights. So if no flag names them anew, their
    fate does not hold the run up.
    """
    origin = stored.get(setting)
    if not (origin and name):
        return [f"{setting}: {earlier_name} → {name}"] if origin or name else []
    if isinstance(origin, str):  # Recipes of version 0.1 hold only the last part of the path.
        return [] if origin == Path(name).name else [f"{setting}: {earlier_name} → {name}"]
    same_place = earlier_name is not None and Path(name).absolute() == Path(earlier_name).absolute()
    try:
        if _holds_origin(name, origin, same_place):
            return []
    except UserError:
        if same_place:
            return []
        raise
    change = f"{setting}: {name} holds other weights than the run began from"
    if same_place and not by_flag:
        warn(f"{change}; the run goes on from its own checkpoint")
        return []
    return [change]


def _holds_origin(name: str, origin: dict[str, Any], same_place: bool) -> bool:
    place, which = find_weights(name)
    if isinstance(place, Run):
        if origin["run"]:  # The run may have trained on since, and pruned that checkpoint.
            kept = (place.checkpoint(step).checksums.values() for step in place.steps())
            return (same_place and place.id == origin["run"]) or any(origin["checksum"] in sums for sums in kept)
        place = place.newest(lambda checkpoint: checkpoint)
    if not isinstance(place, Checkpoint):
        return False
    return place.checksums.get(which or place.metadata.preferred) == origin["checksum"]
