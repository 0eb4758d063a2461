"""A solver: DDIM with fresh noise at each step (Song et al., 2021), for any noise schedule.

    python sample.py --plugins examples/stochastic_ddim.py --sampler.solver stochastic_ddim --sampler.eta 0.5 \
        --checkpoint runs/demo --prompt "a red circle in the top left" --out samples/stochastic
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from icfg.diffusion import SOLVERS, Denoiser, Solver


@SOLVERS.register("stochastic_ddim")
@dataclass(frozen=True)
class StochasticDdim(Solver):
    """DDIM with η.

    Args:
        eta: How much of the noise is renewed at each step. 0 is deterministic, and 1 is DDPM.
    """

    eta: float = 1.0

    def solve(self, denoiser: Denoiser, x: Tensor, steps: int) -> Tensor:
        times = np.linspace(denoiser.first_time, 0, steps + 1)
        alpha, sigma = denoiser.alpha_sigma(times)
        for i in range(steps):
            noise = denoiser.predict_noise(x, times[i], progress=i / steps)
            clean = (x - noise * sigma[i]) / alpha[i]
            snr_ratio = (alpha[i] * sigma[i + 1] / (sigma[i] * alpha[i + 1])) ** 2
            renewed = self.eta**2 * (1 - snr_ratio)
            noise = noise * (1 - renewed) ** 0.5 + denoiser.draw_noise() * renewed**0.5
            x = clean * alpha[i + 1] + noise * sigma[i + 1]
        return x
