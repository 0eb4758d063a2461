"""The distribution of β in training: the run's policy applied to the shards' r, or else what the run logged."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from icfg.datasets.manifest import Dataset
from icfg.diffusion.policy import POLICIES, PolicyConfig
from icfg.experiments.report import plots
from icfg.experiments.report.blocks import Block, Cell, Gallery, Heading, Table
from icfg.experiments.report.digits import Number
from icfg.experiments.report.runs import Entry, Group
from icfg.runtime.errors import describe, require, warn

IMAGES = 4096  # At most this many are read from the shards.
DECIMALS = 3


def beta_section(groups: Sequence[Group], colours: plots.Colours) -> Iterator[Block]:
    yield Heading("The distribution of β")
    yield "Over the captions that are shown. The dropped ones have β = 0."
    rows: list[list[Cell]] = []
    samples = {}
    for group in groups:
        entry = group.entries[0]
        try:
            beta, bounded, weights, source = _from_shards(entry)
            samples[group], squares = (beta, weights), beta**2
        except (OSError, ValueError, EOFError) as error:
            has_policy = entry.config.policy.name in POLICIES.entries
            cause = (
                "shards are gone, damaged or not those that it was trained on" if has_policy else "policy is a plugin's"
            )
            warn(f"no histogram of β for {group.name}: {describe(error)}")  # The page gets shared, so it holds no path.
            yield f"No histogram for {group.name}, whose {cause}."
            logged = ~np.isnan(entry.log["beta_mean"])
            if not logged.any():
                continue
            beta, deviations, bounded = (entry.log[f"beta_{key}"][logged] for key in ("mean", "std", "bounded"))
            squares, weights, source = beta**2 + deviations**2, np.ones_like(beta), "the log"
        mean, square, share = (float(np.average(values, weights=weights)) for values in (beta, squares, bounded))
        deviation, policy = max(0.0, square - mean**2) ** 0.5, entry.config.policy
        numbers = (Number(value, DECIMALS) for value in (float(policy.p_uncond), mean, deviation, share))
        rows.append([group.name, policy.name, *numbers, source])
    if rows:
        yield Table(
            "beta", "β by run", ["run", "policy", "dropped", "mean", "deviation", "share at a bound", "from"], rows
        )
    if samples:
        yield Gallery("", [plots.histograms(samples, colours)])


def _from_shards(entry: Entry) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
    """Return β for the captions of a sample of images, whether a bound acted, and how often training draws each."""
    dataset = Dataset(entry.run.data_folder(entry.config.data.path))
    if entry.run.steps():
        trained = entry.run.newest(lambda checkpoint: checkpoint.metadata)
        shards_encoders = {role: trained.recipe.get("encoders", {}).get(role) for role in dataset.manifest.fingerprints}
        dataset.require_encoders(trained.resolution, shards_encoders)
        same = trained.recipe.get("data", {}).get("train") == dataset.manifest.splits["train"].content
        require(same, f"{dataset.folder} holds other data than the run was trained on")
    split = dataset.split("train")
    positions = np.sort(np.random.default_rng(0).choice(len(split), min(IMAGES, len(split)), replace=False))
    similarities = [split[position].r for position in positions]
    r = np.concatenate(similarities)
    beta, bounded = _scales(entry.config.policy, r, dataset.manifest.r_mean)
    weights = np.concatenate([np.full(len(own), 1 / len(own)) for own in similarities])
    return beta, bounded, weights, f"{len(positions):,} of {len(split):,} images"


def _scales(policy: PolicyConfig, r: Any, r_mean: float) -> tuple[Any, Any]:
    """Apply the policy with no caption dropped. torch is imported only for a policy that needs it."""
    never_dropped: Any = np.ones_like(r)
    if policy.rule.takes_numpy:
        return policy.scales(r, r_mean, never_dropped)
    import torch

    beta, bounded = policy.scales(torch.from_numpy(r).float(), r_mean, torch.from_numpy(never_dropped))
    return beta.numpy(), bounded.numpy()
