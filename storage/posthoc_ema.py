"""An EMA whose length is chosen after training (Karras et al., 2024).

A power-function average at step T weighs the weights of step t by t^γ. Its width is the standard deviation of that
profile, as a share of T. Checkpoints hold a few such averages, and any other is close to a weighted sum of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from icfg.runtime.errors import UserError, require
from icfg.storage.checkpoint import Checkpoint, Tensors, write_checkpoint
from icfg.storage.ema_sources import (
    FORMAT,
    EmaSources,
    compute_sources_checksum,
    get_pin_path,
    get_reconstruction_directory,
    get_stored_widths,
    has_all_permanent_steps,
    is_reconstruction_stored,
    list_available_sources,
    read_pin,
)
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.search import Found
from icfg.storage.weight_names import POWER_AVERAGES, posthoc_width

MAX_PROFILE_ERROR = 0.15  # The largest relative distance between the wanted profile and the one that is put together.


class Profile(NamedTuple):
    """The average of this width at this step."""

    step: int
    width: float


def exponent(width: float) -> float:
    """Return the γ of a width, by solving width² = (γ + 1) / ((γ + 2)² (γ + 3))."""
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


def fit(stored: Sequence[Profile], wanted: Profile) -> tuple[np.ndarray, float]:
    """Return the factors of the stored averages whose sum is closest to the wanted one, and its relative error."""
    steps = np.array([profile.step for profile in [*stored, wanted]], np.float64)
    powers = np.array([exponent(profile.width) + 1 for profile in [*stored, wanted]])
    # A profile is p t^(p − 1) / T^p up to its step T. So the product of two has a closed integral up to the earlier T.
    earlier = np.minimum.outer(steps, steps)
    tails = powers[:, None] * (earlier / steps[:, None]) ** powers[:, None]
    products = tails * tails.T / (np.add.outer(powers, powers) - 1) * (wanted.step / earlier)
    factors = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1], rcond=1e-9)[0]
    factors /= factors.sum()  # Any other sum would scale the weights.
    residual = np.append(factors, -1)
    return factors, float(np.sqrt(max(0.0, residual @ products @ residual) / products[-1, -1]))


def resolve_sources(checkpoint: Checkpoint, width: float) -> EmaSources:
    """Return the pinned sources of the EMA of `width`, or else fit it to the checkpoints that the run has now."""
    if pin := read_pin(checkpoint.folder, width):
        return pin
    sources = list_available_sources(checkpoint, width)
    profiles = [Profile(source.metadata.step, each) for source in sources for each in get_stored_widths(source)]
    factors, error = fit(profiles, Profile(checkpoint.metadata.step, width))
    require(
        error <= MAX_PROFILE_ERROR,
        f"the {len(sources)} checkpoints up to {checkpoint.folder} give an EMA of width {width} only with an error of "
        f"{error:.0%}, and the limit is {MAX_PROFILE_ERROR:.0%}; choose a width nearer to one of "
        f"{get_stored_widths(checkpoint)}, or keep more checkpoints (train.keep, train.save_every)",
    )
    factors_by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for profile, factor in zip(profiles, factors.tolist(), strict=True):
        factors_by_step[profile.step][str(profile.width)] = factor
    checksum = compute_sources_checksum(sources, width)
    return EmaSources(width, list(factors_by_step), list(factors_by_step.values()), checksum, is_complete=False)


def pin_sources(run: Run, checkpoint: Checkpoint, width: float) -> None:
    """Fix the weights of the EMA of `width`, unless they are fixed already. Requires `run.lock_ema_sources`."""
    path = get_pin_path(checkpoint.folder, width)
    if width not in get_stored_widths(checkpoint) and not path.exists():
        sources = resolve_sources(checkpoint, width)
        is_complete = has_all_permanent_steps(run, checkpoint, sources.steps)
        FORMAT.write(path, sources._replace(is_complete=is_complete)._asdict())


def pin_weights(run: Run, checkpoint: Checkpoint, weights_name: str) -> Row:
    """Keep pruning from changing the weights `weights_name`. Returns the keys that identify them in a score's row."""
    if (width := posthoc_width(weights_name)) is None:
        return {}
    with run.lock_ema_sources():
        pin_sources(run, checkpoint, width)
    return {"weights_checksum": resolve_sources(checkpoint, width).checksum}


def store_reconstruction(checkpoint: Checkpoint, width: float) -> None:
    """Write the pinned EMA of `width` into the checkpoint, so that it no longer depends on earlier checkpoints."""
    directory = get_reconstruction_directory(checkpoint.folder, width)
    metadata = replace(checkpoint.metadata, preferred="ema")
    write_checkpoint(directory, metadata, {"ema": posthoc_average(checkpoint, width)})


def posthoc_average(checkpoint: Checkpoint, width: float) -> Tensors:
    """Return the average of this width at the checkpoint's step, from it and the run's earlier checkpoints."""
    if not is_reconstruction_stored(checkpoint.folder, width):
        try:
            return _reconstruct(checkpoint, resolve_sources(checkpoint, width))
        except (UserError, FileNotFoundError):
            with checkpoint.reading():  # Pruning may have stored the weights and deleted a source meanwhile.
                if not is_reconstruction_stored(checkpoint.folder, width):
                    raise
    with checkpoint.reading():
        return Checkpoint(get_reconstruction_directory(checkpoint.folder, width)).load("ema")


def _reconstruct(checkpoint: Checkpoint, sources: EmaSources) -> Tensors:
    run, width = Found(checkpoint, None).run(), sources.width
    earlier_steps = sorted(set(sources.steps[:-1]).intersection(run.steps())) if run else []
    checkpoints = [*(run.checkpoint(step) for step in earlier_steps if run), checkpoint]
    missing_steps = sorted(set(sources.steps[:-1]).difference(earlier_steps))
    require(
        compute_sources_checksum(checkpoints, width) == sources.checksum,
        f"the ema-{width} weights of {checkpoint.folder} were scored from earlier checkpoints that are now "
        f"{f'missing, such as step {missing_steps[0]:,}' if missing_steps else 'different'}; restore them, or delete "
        f"{get_pin_path(checkpoint.folder, width)} to reconstruct other weights from the remaining ones",
    )
    sums: Tensors = {}
    for source, factors in zip(checkpoints, sources.factors, strict=True):
        averages = source.load(POWER_AVERAGES)
        for key in sorted(averages):  # The order of a floating-point sum decides its last bit.
            stored_width, _, name = key.partition("/")
            sums[name] = sums.get(name, 0) + averages[key].double() * factors[str(float(stored_width))]
    weights = checkpoint.load("ema")  # Buffers and frozen weights are not averaged.
    return weights | {name: total.to(weights[name].dtype) for name, total in sums.items()}
