"""Defines Stable Diffusion's noise schedule, x_t = α_t x_0 + σ_t ε. Time runs from 1 to 1000, as in U-ViT."""

import numpy as np
from numpy.typing import ArrayLike

from icfg.diffusion.process import TIMESTEPS

BETAS = np.linspace(0.00085**0.5, 0.012**0.5, TIMESTEPS) ** 2
_LOG_ALPHAS = np.append(0.0, 0.5 * np.log1p(-BETAS).cumsum())


def alpha_sigma(t: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return α_t and σ_t in float64. Between integer times, log α is interpolated linearly."""
    log_alpha = np.interp(np.asarray(t, dtype=np.float64), np.arange(TIMESTEPS + 1), _LOG_ALPHAS)
    return np.exp(log_alpha), np.sqrt(-np.expm1(2 * log_alpha))
