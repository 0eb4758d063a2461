"""Illustrates Theorem 3.1 in one dimension.

Even with exact scores, guided samples do not follow the tilted distribution unless w = 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from icfg.diffusion import Guidance, SamplerConfig, solve
from icfg.diffusion.guidance import Point, guide
from icfg.diffusion.process import TIMESTEPS
from icfg.diffusion.schedule import alpha_sigma
from icfg.experiments.figures import save_plot
from icfg.runtime.sections import stored_form

# The quantiles at these levels are used instead of random samples, because they have no sampling noise.
LEVELS = (torch.arange(1000, dtype=torch.float64) + 0.5) / 1000
GRID = torch.linspace(-8, 8, 2001, dtype=torch.float64)


@dataclass(frozen=True)
class Mixture:
    """A mixture of equally likely Gaussians. Each component is a mean and a standard deviation."""

    components: tuple[tuple[float, float], ...]

    def _diffused(self, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        """Return each component's log density at time t, up to a shared constant, and each component's score."""
        alpha, sigma = map(float, alpha_sigma(t))
        mean, deviation = x.new_tensor(self.components).T
        offset = x[:, None] - alpha * mean
        variance = (alpha * deviation) ** 2 + sigma**2
        log_density = -(offset**2 / variance + variance.log()) / 2
        score = -offset / variance
        return log_density, score

    def log_density(self, x: Tensor) -> Tensor:
        """Return the log density at time 0, up to a constant."""
        log_densities, _ = self._diffused(x, 0)
        return log_densities.logsumexp(dim=1)

    def epsilon(self, x: Tensor, t: float) -> Tensor:
        """Return the exact noise prediction, −σ_t ∇ log q_t(x)."""
        log_density, score = self._diffused(x, t)
        _, sigma = alpha_sigma(t)
        return -float(sigma) * (log_density.softmax(dim=1) * score).sum(dim=1)


CONDITIONAL = Mixture(((1.0, 0.5),))
UNCONDITIONAL = Mixture(((-1.0, 0.5), (1.0, 0.5)))


def tilted_quantiles(conditional: Mixture, unconditional: Mixture, w: float, t: float) -> Tensor:
    """Return the quantiles of the tilted distribution after the forward process has diffused it to time t.

    At time 0 the tilted distribution is Equation 11: q(x) (q(x|c) / q(x))^(w + 1).
    """
    mass = ((1 + w) * conditional.log_density(GRID) - w * unconditional.log_density(GRID)).softmax(dim=0)
    alpha, sigma = map(float, alpha_sigma(t))
    cdf = torch.special.ndtr((GRID[:, None] - alpha * GRID) / sigma) @ mass
    return torch.from_numpy(np.interp(LEVELS, cdf, GRID))


def guided_quantiles(conditional: Mixture, unconditional: Mixture, w: float, sampler: SamplerConfig) -> Tensor:
    """Return the quantiles of the samples that CFG generates.

    In one dimension the flow keeps the order of the samples, so it maps quantiles to quantiles.
    """
    stencil = Guidance(w=w).stencil()

    def epsilon(z: Tensor, t: Tensor, scales: tuple[Point, ...]) -> Tensor:
        predictions = []
        for scale, x in zip(scales, z.chunk(len(scales)), strict=True):
            mixture = conditional if scale else unconditional
            predictions.append(mixture.epsilon(x, float(t[0])))
        return torch.cat(predictions)

    def guided_epsilon(z: Tensor, t: Tensor) -> Tensor:
        return guide(epsilon, stencil, z, t)

    # The schedule ends with α = 0.068, not 0, so sampling from N(0, 1) would miss the target even with w = 0. Start
    # from the tilted distribution at the last time step instead.
    start = tilted_quantiles(conditional, unconditional, w, TIMESTEPS)
    return solve(guided_epsilon, start, sampler.steps, sampler.solver)


def draw_theorem(strengths: Sequence[float], out: Path) -> None:
    """Plot the tilted and guided densities for each strength w, with the Wasserstein-1 distance between them."""
    sampler = SamplerConfig(steps=500)
    rows = []
    figure = Figure(figsize=(max(3 * len(strengths), 4), 3), layout="constrained")
    panels = figure.subplots(1, len(strengths), sharex=True, sharey=True, squeeze=False)[0]
    for axes, w in zip(panels, strengths, strict=True):
        tilted = tilted_quantiles(CONDITIONAL, UNCONDITIONAL, w, t=1)  # The solver stops at t = 1.
        guided = guided_quantiles(CONDITIONAL, UNCONDITIONAL, w, sampler)
        distance = float((guided - tilted).abs().mean())
        moments = {}
        for name, x, style in (("tilted", tilted, "-"), ("guided", guided, "--")):
            density = np.gradient(LEVELS.numpy(), x.numpy())
            axes.plot(x, density, style, label=name)
            moments[name] = {"mean": float(x.mean()), "deviation": float(x.std(correction=0))}
        axes.set(title=f"w = {w:g}: distance {distance:.3f}", xlabel="x")
        rows.append({"w": w, "distance": distance, **moments})
    panels[0].set(ylabel="density", ylim=(0, None))
    panels[0].legend()
    save_plot(figure, {"sampler": stored_form(sampler), "strengths": rows}, out)
