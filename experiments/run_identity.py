"""The identity of a run: everything that affects its results. Reports and studies pool only runs that are seeds.

The identity fails closed. It holds every setting and every field of the checkpoint metadata that is not listed here as
irrelevant, and a run whose inputs are not recorded is a seed of no other run.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from icfg.diffusion import Guidance
from icfg.runtime.errors import UserError
from icfg.runtime.nested import Settings, differences, flattened
from icfg.runtime.sections import stored_form
from icfg.storage.history_file import read_history
from icfg.storage.metadata import CheckpointMetadata, get_policy_default_v
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.config_files import load_run_config

_ORIGINS = ("init_from", "branch_from")
# These determine where a run is stored, and how its work is divided, logged, saved or scored.
_IRRELEVANT_SETTINGS = {
    "": ("run_dir", "seed", "compile", "evaluation", "lineage"),
    "data": ("text_cache", "source"),
    "train": (
        *("accumulate", "activation_checkpointing", "keep", "trackers", "log_every", "validate_every"),
        *("preview_every", "preview_images", "save_every", "save_minutes"),
    ),
}
# Checkpoints record these inputs by content, so their paths may differ between seeds.
_INPUT_PATHS = ("encoders.autoencoder", "encoders.clip", "model.stable_diffusion")
# These describe one checkpoint, or follow from the config, the recipe or the origin of the weights.
_IRRELEVANT_METADATA = (
    *("step", "preferred", "permanent", "progress", "initial_share", "training_sets"),
    *("model", "encoders", "resolution", "guidance", "sampler", "default_v", "policy", "encoder_fingerprint"),
)


@dataclass(frozen=True)
class RunIdentity:
    """A run's seed, and all else that affects its results.

    `settings` holds settings and checksums by dotted name. `train.steps` is not among them, because it affects earlier
    steps only through `decay`. `is_verified` is False if no checkpoint records the training data, or if history.json is
    unreadable. `parent` is the identity of the run that a branch continues, if that run was found.
    """

    seed: int
    settings: dict[str, Any]
    is_verified: bool
    parent: "RunIdentity | None"


def find_seed_mismatch(first: RunIdentity, second: RunIdentity) -> str | None:
    """Return why two runs must not be pooled, or None if they are independent and equal but for the seed."""
    if changes := differences(first.settings, second.settings):
        return "; ".join(changes)
    if not (first.is_verified and second.is_verified):
        return "no checkpoint records the training data of one of them, or its history.json is unreadable"
    if first.seed == second.seed:
        return f"both have seed {first.seed}"
    if first.settings["branch_from"] is None:
        return None
    if first.parent is None or second.parent is None:
        return "they are branches, and the parent of one is neither at its branch_from nor among the given runs"
    if find_seed_mismatch(first.parent, second.parent):
        return "they branch from one run, or from runs that are not seeds of each other"
    return None


def get_relevant_settings(config: Config) -> Settings:
    """Return the settings that can affect a run's results, with the paths of its inputs and with `train.steps`."""
    settings = stored_form(config)
    if config.data.path is not None:  # The source's settings apply only to a run that prepares its own data.
        own_keys = (*vars(config.data), *config.data.features)
        settings["data"] = {key: value for key, value in settings["data"].items() if key in own_keys}
    for section, keys in _IRRELEVANT_SETTINGS.items():
        for key in keys:
            (settings[section] if section else settings).pop(key, None)
    return settings


def read_newest_metadata(run: Run) -> CheckpointMetadata | None:
    """Return the metadata of the run's newest readable checkpoint, or None if it has none."""
    try:
        return run.newest(lambda checkpoint: checkpoint.metadata)
    except UserError:
        return None


def resolve_guidance(config: Config, metadata: CheckpointMetadata | None) -> Guidance:
    """Return the run's guidance with a numeric `v`."""
    return config.guidance.resolve(metadata.default_v if metadata else get_policy_default_v(config.policy.name))


def read_identity(
    run: Run, config: Config, metadata: CheckpointMetadata | None, other_runs: Sequence[Run] = ()
) -> RunIdentity:
    """Return the identity of `run`. A branch's parent is searched at `branch_from`, and then in `other_runs`."""
    settings = flattened(get_relevant_settings(replace(config, guidance=resolve_guidance(config, metadata))))
    del settings["train.steps"]
    if metadata is None:
        return RunIdentity(config.seed, settings, is_verified=False, parent=None)

    recorded = _get_recorded_settings(metadata)
    seed = recorded.pop("seed", config.seed)
    source_keys = {*config.data.HARMLESS, *config.data.options.keys() - set(config.data.features)}
    for name in (*_INPUT_PATHS, *(f"data.{key}" for key in source_keys)):
        settings.pop(name, None)
    is_verified = "data.train" in recorded
    try:
        settings |= _read_resume_changes(run, settings.keys() - recorded.keys(), metadata.step)
    except (OSError, UserError):
        is_verified = False
    settings |= recorded | _read_plugin_changes(run, metadata)

    parent = None
    if isinstance(origin := metadata.recipe.get("init_from"), dict):
        settings["init_from"] = origin["checksum"]
    if isinstance(origin := metadata.recipe.get("branch_from"), dict):
        settings["branch_from"] = f"step {origin['step']}"
        path = Path(str(config.branch_from))
        parent = _find_parent(origin, [Run(path), Run(path.parent.parent), *other_runs])
    return RunIdentity(seed, settings, is_verified, parent)


def _get_recorded_settings(metadata: CheckpointMetadata) -> dict[str, Any]:
    """Return what a checkpoint records of its training, by dotted name, except for the origin of its weights."""
    fields = {key: value for key, value in stored_form(metadata).items() if key not in _IRRELEVANT_METADATA}
    recorded = flattened({key: value for key, value in fields.pop("recipe").items() if key not in _ORIGINS} | fields)
    for role in ("autoencoder", "clip"):  # The recipe stores the shards' fingerprints under the encoders' settings.
        if f"encoders.{role}" in recorded:
            recorded[f"fingerprints.data_{role}"] = recorded.pop(f"encoders.{role}")
    return recorded


def _read_resume_changes(run: Run, names: set[str], last_step: int) -> dict[str, Any]:
    """Return the values that training used up to `last_step`, for settings that may change when a run resumes."""
    periods: list[tuple[int, dict[str, Any]]] = []
    for start in reversed(read_history(run)):
        if start["step"] < last_step:  # Otherwise it took no step, or a later start repeated its steps.
            periods.insert(0, (last_step, flattened(start["settings"])))
            last_step = start["step"]
    # Sampling does not affect the weights, and a decay may change only before it begins.
    names = {
        name for name in names if not name.startswith(("guidance.", "sampler.", "optimizer.decay_steps", *_ORIGINS))
    }
    return dict(_summarize_periods(periods, names))


def _read_plugin_changes(run: Run, metadata: CheckpointMetadata) -> dict[str, Any]:
    """Return the digests of each plugin's code over the run's checkpoints. A plugin may be edited between resumes."""
    periods = []
    for step in run.steps() if metadata.plugin_code else ():
        with suppress(OSError, UserError):  # The checkpoint is corrupt, or has just been pruned.
            periods.append((step, flattened(run.checkpoint(step).metadata.plugin_code, "plugin_code.")))
    return dict(_summarize_periods(periods, {name for _, digests in periods for name in digests}))


def _summarize_periods(periods: Sequence[tuple[int, Mapping[str, Any]]], names: set[str]) -> Iterator[tuple[str, Any]]:
    """Yield each name with its only value, or with a text such as "fp32 until step 100, then bf16".

    Each period is its last step and the values that applied during it.
    """
    for name in sorted(names):
        values = [(step, settings[name]) for step, settings in periods if name in settings]
        spans = [list(span)[-1] for _, span in groupby(values, key=lambda pair: pair[1])]
        if spans:
            *earlier_spans, (_, last_value) = spans
            prefix = "".join(f"{value} until step {step:,}, then " for step, value in earlier_spans)
            yield name, f"{prefix}{last_value}" if prefix else last_value


def _find_parent(origin: Mapping[str, Any], candidates: Sequence[Run]) -> RunIdentity | None:
    """Return the identity of the candidate that trained the checkpoint which a recipe's `branch_from` describes."""
    for run in candidates:
        with suppress(OSError, UserError):  # The candidate is not a run, or lacks the checkpoint.
            if run.id != origin["run"] and origin["checksum"] not in run.checkpoint(origin["step"]).checksums.values():
                continue
            metadata = run.newest(lambda checkpoint: checkpoint.metadata)
            # Every branch holds a copy of the checkpoint that it began from, but has not trained it.
            if (metadata.recipe.get("branch_from") or {"step": 0})["step"] < origin["step"]:
                return read_identity(run, load_run_config(run), metadata, candidates)
    return None
