"""Resolves an unstated `encoders.latent_scale`, and checks the variance of the latents that a new run trains on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from icfg.datasets.manifest import Dataset
from icfg.models.autoencoder import draw_latents, load_autoencoder
from icfg.models.config import PIXELS
from icfg.models.latent_normalization import LatentNormalization, read_latent_normalization
from icfg.runtime import processes
from icfg.runtime.errors import UserError
from icfg.storage.locate import load_metadata
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.initial import require_dataset_encoder

MEASURED_IMAGE_COUNT = 256
# The accepted standard deviation. It includes 0.5, which the VAEs of EDM models are normalized to.
MIN_STD, MAX_STD = 0.4, 2.5


def all_ranks_resolve_latent_scale(config: Config, dataset: Dataset) -> Config:
    """Return `config` with a numeric `encoders.latent_scale`.

    An unstated scale is that of the weights that training continues from, or else that of the autoencoder.
    """
    if config.encoders.latent_scale is not None:
        return config
    scale = processes.all_ranks_wait_for_main(lambda: _select_latent_scale(config, dataset))
    return replace(config, encoders=replace(config.encoders, latent_scale=scale))


def measure_latent_std(dataset: Dataset, normalization: LatentNormalization) -> float:
    """Return the standard deviation of the normalized latents of evenly spaced training images."""
    split = dataset.split("train")
    indices = np.linspace(0, len(split) - 1, min(len(split), MEASURED_IMAGE_COUNT), dtype=int)
    moments = torch.from_numpy(np.stack([split[index].moments for index in indices]))
    noise = torch.randn(len(indices), *dataset.manifest.latent_shape, generator=torch.Generator().manual_seed(0))
    offset, gain = normalization.create_offset_and_gain(moments.device)
    return float(((draw_latents(moments, noise) - offset) * gain).std())


def _select_latent_scale(config: Config, dataset: Dataset) -> float:
    source = config.run_dir if Run(Path(config.run_dir)).steps() else config.branch_from or config.init_from
    if source is not None:
        return load_metadata(source).latent_normalization.scale
    name = config.encoders.autoencoder
    require_dataset_encoder(dataset, load_autoencoder(name))
    normalization = read_latent_normalization(name)
    if name == PIXELS:  # Pixels span [−1, 1] by convention, whatever their variance.
        return normalization.scale
    std = measure_latent_std(dataset, normalization)
    if not MIN_STD <= std <= MAX_STD:
        raise UserError(
            f"encoders.latent_scale is not set, and the scale of {name}, {normalization.scale:g}, gives the training "
            f"latents in {dataset.folder} a standard deviation of {std:.3g}; expected {MIN_STD} to {MAX_STD}. "
            f"Set --encoders.latent_scale {normalization.scale / std:.4g} for unit variance, or any other value to "
            "skip this check"
        )
    return normalization.scale
