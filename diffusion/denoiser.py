"""What a solver is given: the guided network as a function of x and t, and the noise schedule."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from icfg.diffusion.config import SamplerConfig
from icfg.diffusion.process import TIMESTEPS, NoisePrediction, Process
from icfg.runtime.errors import require

SMALLEST_ALPHA = 1e-3  # x₀ is found from ε by dividing by α, so sampling starts where α is at least this.


class Denoiser:
    """The guided network, for one batch. It knows nothing of text.

    `progress` is the share of the solver's steps that are done, from 0 to below 1. Guidance intervals go by it.
    """

    def __init__(
        self,
        guided_noise: Callable[[Tensor, Tensor, float], Tensor],
        process: Process,
        initial_noise: Tensor,
        scheduler_options: Mapping[str, object] | None = None,
    ) -> None:
        self._guided_noise, self._process, self._initial_noise = guided_noise, process, initial_noise
        # A pretrained model's own settings, under the names that diffusers' schedulers give them.
        self.scheduler_options = scheduler_options or {}
        self._latest_time = 0.0

    def alpha_sigma(self, times: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the process's α and σ at these times, in float64."""
        alpha, sigma = self._process.alpha_sigma(torch.from_numpy(np.array(times, np.float64, ndmin=1)))
        shape = np.shape(times)  # Indexing with () turns an array of no dimensions into a number.
        return alpha.double().numpy().reshape(shape)[()], sigma.double().numpy().reshape(shape)[()]

    @cached_property
    def first_time(self) -> int:
        """The time at which sampling starts. It is 1000, unless α vanishes there."""
        alpha, _ = self.alpha_sigma(np.arange(TIMESTEPS + 1))
        return int(np.flatnonzero(alpha >= SMALLEST_ALPHA).max())

    def predict_noise(self, x: Tensor, t: float, progress: float) -> Tensor:
        """Return the guided prediction of ε at time `t`."""
        self._latest_time = max(self._latest_time, float(t))
        return self._guided_noise(x, x.new_full((len(x),), float(t)), progress)

    def predict_clean(self, x: Tensor, t: float, progress: float) -> Tensor:
        """Return the guided prediction of x₀ at time `t`, which must not be above `first_time`."""
        alpha, sigma = self.alpha_sigma(float(t))
        return (x - self.predict_noise(x, t, progress) * sigma) / alpha

    def draw_noise(self) -> Tensor:
        """Return fresh noise for a stochastic solver. Each image's draws depend on its seed, and not on its batch."""
        noise = self._initial_noise
        rows = [generator.standard_normal(noise.shape[1:], np.float32) for generator in self._generators]
        return torch.from_numpy(np.stack(rows)).to(noise)

    @cached_property
    def _generators(self) -> list[np.random.Generator]:
        hashes = (hashlib.sha256(row.tobytes()).digest() for row in self._initial_noise.cpu().numpy())
        return [np.random.default_rng(int.from_bytes(each)) for each in hashes]

    def sample(self, sampler: SamplerConfig) -> Tensor:
        """Carry the initial noise to a sample."""
        alpha, sigma = self.alpha_sigma(self.first_time)
        deviation = float(np.hypot(alpha, sigma))  # Of x at the first time, for data of unit variance.
        x = self._initial_noise if np.isclose(deviation, 1) else self._initial_noise * deviation
        sample = sampler.entry("solver").solve(self, x, sampler.steps)
        require(
            self._latest_time > 1,
            f"the solver {sampler.solver} must give its times on the scale from 0 to {TIMESTEPS}, and not from 0 to 1",
        )
        return sample


def solve(
    predict_noise: Callable[[Tensor, Tensor], Tensor], noise: Tensor, steps: int = 50, solver: str = "uvit"
) -> Tensor:
    """Carry `noise` to a sample on Stable Diffusion's schedule. `predict_noise(x, t)` gets times in (0, 1000]."""
    denoiser = Denoiser(lambda x, t, progress: predict_noise(x, t), NoisePrediction(), noise)
    return denoiser.sample(SamplerConfig(solver, steps))
