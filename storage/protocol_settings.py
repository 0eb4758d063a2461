"""Completes a run's settings with the parts of its scoring protocol that only its checkpoints record."""

from icfg.diffusion.guidance import resolve_v
from icfg.runtime.errors import UserError
from icfg.runtime.nested import Settings, merged
from icfg.storage.run import Run


def add_checkpoint_settings(settings: Settings, run: Run) -> Settings:
    """Return `settings` with a numeric `guidance.v`, and with the `fingerprints` of the run's newest checkpoint.

    For a trained run, `prompts` is the digest of the validation split.
    """
    try:
        metadata = run.newest(lambda checkpoint: checkpoint.metadata)
    except UserError:  # The run has no readable checkpoint, so there is none to rank or to prune.
        return settings
    additions: Settings = {"fingerprints": metadata.fingerprints}
    if prompts := metadata.recipe.get("data", {}).get("val"):
        additions["prompts"] = prompts
    if {"v", "w"} <= (guidance := settings.get("guidance", {})).keys():
        default_v = 0.0 if guidance.get("strict") or guidance.get("newton") else metadata.default_v
        additions["guidance"] = {"v": resolve_v(guidance["v"], guidance["w"], default_v)}
    return merged(settings, additions)
