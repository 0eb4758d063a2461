"""Beginning a run where another stands: with its weights, optimizer, EMA and data position, under other settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from icfg.evaluation.overlap import OverlapCheck
from icfg.models.autoencoder import load_autoencoder
from icfg.models.decoder_exchange import require_same_encoder
from icfg.runtime import processes
from icfg.runtime.errors import UserError, require, warn_for_all
from icfg.runtime.nested import differences
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.lineage import read_lineage
from icfg.storage.locate import Loaded, all_ranks_load_weights
from icfg.storage.metadata import CheckpointMetadata
from icfg.training.config import Config
from icfg.training.initial import essentials, require_dataset_encoder, verify_lineage
from icfg.training.recipe import Recipes, decay_has_begun, examples_before, origin_of


class Branch:
    """The checkpoint that a new run branches from. Making one refuses a config that cannot go on from there."""

    def __init__(self, config: Config, recipes: Recipes, given: Loaded) -> None:
        if not (isinstance(given.checkpoint, Checkpoint) and given.checkpoint.is_resumable()):
            raise UserError(f"{config.branch_from} holds no optimizer state; start from its weights with --init_from")
        self.checkpoint = given.checkpoint
        parent = validate_branch(self.checkpoint, config, recipes)
        self._changes = recipes.changes(parent.recipe)
        origin = origin_of(str(config.branch_from), given)
        origin |= {"step": parent.step, "examples": examples_before(parent.recipe, parent.step + 1)}
        # This is what the new run's first checkpoint would say, had the run got there by itself.
        self.metadata: CheckpointMetadata = replace(
            parent, recipe=recipes.current({"branch_from": origin}), default_v=config.policy.rule.default_v
        )

    def announce(self) -> None:
        folder, parent = self.checkpoint.folder, self.checkpoint.metadata
        changes = f", with other settings (was → now): {'; '.join(self._changes)}" if self._changes else ""
        processes.say(f"branching from {folder}{changes}")
        if decay_has_begun(parent.recipe, parent.step):
            warn_for_all(
                f"the learning rate had begun to decay there, and may now jump. To avoid that, branch from the "
                f"checkpoint of step {parent.recipe['decay']['after']:,}"
            )


def validate_branch(checkpoint: Checkpoint, config: Config, recipes: Recipes) -> CheckpointMetadata:
    """Refuse a config that cannot branch from `checkpoint`.

    Return its metadata, with the config's autoencoder and the verified lineage.
    """
    directory, parent = checkpoint.folder, checkpoint.metadata
    expected = replace(parent, model=config.model, encoders=config.encoders, resolution=config.data.resolution)
    mismatches = differences(essentials(parent), essentials(expected))
    require(
        not mismatches, f"a branch must keep the network of {directory} (its → the config's): {'; '.join(mismatches)}"
    )
    require(
        config.train.steps > parent.step,
        f"{directory} has done {parent.step:,} steps, and a branch counts on from there; raise train.steps above that",
    )
    decay_steps, steps_left = config.optimizer.decay_steps, config.train.steps - parent.step
    require(
        decay_steps <= steps_left or decay_has_begun(parent.recipe, parent.step),
        f"the branch has {steps_left:,} steps after {directory}, so optimizer.decay_steps can be at most that, not "
        f"{decay_steps:,}",
    )
    stored = recipes.completed(parent.recipe)
    optimizer, widths = stored["optimizer"]["name"], stored["ema"]["widths"]
    require(
        config.optimizer.name == optimizer,
        f"{directory} holds the state of {optimizer}; to change optimizer.name, give it as --init_from",
    )
    require(
        {*config.ema.widths} <= {*widths},
        f"an average must begin at step 1, so a branch of {directory} can have only the ema.widths {widths}",
    )
    name = config.encoders.autoencoder
    autoencoder = load_autoencoder(name)
    message = f"{directory} was trained with another autoencoder than encoders.autoencoder, {name}"
    require_same_encoder(autoencoder, parent.autoencoder_identity, message)
    if recipes.dataset.manifest.fingerprints["autoencoder"] != stored["encoders"]["autoencoder"]:
        require_dataset_encoder(recipes.dataset, autoencoder)
    check = OverlapCheck(recipes.dataset, config.lineage)
    lineage = verify_lineage(config, check, read_lineage(checkpoint), str(directory))
    return replace(parent, training_sets=lineage).with_autoencoder(autoencoder)


@contextmanager
def all_ranks_open_branch(config: Config, recipes: Recipes) -> Iterator[Branch]:
    """Open `config.branch_from`, and keep that checkpoint from being pruned within the block."""
    with all_ranks_load_weights(str(config.branch_from)) as given:
        yield processes.all_ranks_run(lambda: Branch(config, recipes, given))
