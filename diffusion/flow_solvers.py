"""The solvers of flow matching: Euler's, Heun's, and Euler–Maruyama for the SDE.

They step along the straight path y = (1 − s) x₀ + s ε, whose velocity is ε − x₀. Any process takes this form with
y = x / (α + σ) and s = σ / (α + σ), so they serve every process. In flow matching, y is x and s is t / 1000.
"""

import numpy as np
from torch import Tensor

from icfg.diffusion.denoiser import Denoiser


class _StraightPath:
    """A denoiser in the variables y and s, on a grid that is uniform in time and ends at the image."""

    def __init__(self, denoiser: Denoiser, steps: int) -> None:
        self._denoiser, self._steps = denoiser, steps
        self._times = np.linspace(denoiser.first_time, 0, steps + 1)
        alpha, sigma = denoiser.alpha_sigma(self._times)
        self.scale = alpha + sigma
        self.s = sigma / self.scale
        self.s[-1] = 0.0  # The last step ends at x₀, even if the process still has noise at t = 0.

    def predict(self, y: Tensor, point: int, step: int) -> tuple[Tensor, Tensor]:
        """Return the velocity and ε at a point of the grid. `step` is the solver's step, which guidance goes by."""
        noise = self._denoiser.predict_noise(y * self.scale[point], self._times[point], step / self._steps)
        return (noise - y) / (1 - self.s[point]), noise


def solve_euler(denoiser: Denoiser, x: Tensor, steps: int, stochasticity: float = 0.0) -> Tensor:
    """Take Euler steps. With a `stochasticity` η above 0, take Euler–Maruyama steps of the SDE.

    The SDE is dy = (velocity + η ε) ds + √(2 η s) dW. It has the same marginals as the ODE for any η.
    """
    path = _StraightPath(denoiser, steps)
    y = x / path.scale[0]
    for i in range(steps):
        ds = path.s[i + 1] - path.s[i]
        velocity, noise = path.predict(y, i, step=i)
        y = y + velocity * ds
        if stochasticity and i + 1 < steps:  # No later step could remove noise that the last one added.
            y = y + noise * (stochasticity * ds) + denoiser.draw_noise() * np.sqrt(-2 * stochasticity * path.s[i] * ds)
    return y


def solve_heun(denoiser: Denoiser, x: Tensor, steps: int) -> Tensor:
    """Take Heun steps. The last one is Euler's, because ε is not defined at the image."""
    path = _StraightPath(denoiser, steps)
    y = x / path.scale[0]
    for i in range(steps):
        ds = path.s[i + 1] - path.s[i]
        velocity, _ = path.predict(y, i, step=i)
        if i + 1 < steps:
            velocity_at_end, _ = path.predict(y + velocity * ds, i + 1, step=i)
            velocity = (velocity + velocity_at_end) / 2
        y = y + velocity * ds
    return y
