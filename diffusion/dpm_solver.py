"""DPM-Solver++ (Lu et al., 2022), in its single-step and its multistep form. Both work on any noise schedule."""

import numpy as np
from torch import Tensor

from icfg.diffusion.denoiser import Denoiser


def solve_single_step(denoiser: Denoiser, x: Tensor, steps: int) -> Tensor:
    """Take single steps of order 3, whose inner points lie on a grid that is uniform in time."""
    times = np.linspace(denoiser.first_time, 1, steps + 1)
    alpha, sigma = denoiser.alpha_sigma(times)
    log_snr = np.log(alpha / sigma)

    start = 0
    for order in _orders(steps):
        x_start = x
        clean = denoiser.predict_clean(x, times[start], start / steps)
        for i in range(start + 1, start + order + 1):
            h = log_snr[i] - log_snr[start]
            estimate = x_start * (sigma[i] / sigma[start]) - clean * (alpha[i] * np.expm1(-h))
            if i > start + 1:  # Correct the estimate with the slope in log SNR, as seen at the previous point.
                later_clean = denoiser.predict_clean(x, times[i - 1], (i - 1) / steps)
                slope = (later_clean - clean) / (log_snr[i - 1] - log_snr[start])
                weight = np.expm1(-h) + h if order == 3 else -np.expm1(-h) * h / 2
                estimate = estimate + slope * (alpha[i] * weight)
            x = estimate
        start += order
    return x


def _orders(steps: int) -> list[int]:
    """Divide the evaluations into steps. A multiple of three ends on orders 2 and 1, as the official sampler does."""
    thirds, remainder = divmod(steps, 3)
    if remainder:
        return [3] * thirds + [remainder]
    return [3] * (thirds - 1) + [2, 1]


def solve_multistep(denoiser: Denoiser, x: Tensor, steps: int) -> Tensor:
    """Take the steps of DPM-Solver++ 2M. They equal diffusers', without the seconds that importing diffusers takes."""
    times = _multistep_times(denoiser.first_time, steps, denoiser.scheduler_options.get("timestep_spacing"))
    alpha, sigma = denoiser.alpha_sigma(times)
    h = np.diff(np.log(alpha / sigma))  # The sizes of the steps, in log SNR.

    clean = extrapolated = denoiser.predict_clean(x, times[0], 0.0)
    for i in range(1, steps):
        x = x * (sigma[i] / sigma[i - 1]) - extrapolated * (alpha[i] * np.expm1(-h[i - 1]))
        previous, clean = clean, denoiser.predict_clean(x, times[i], i / steps)
        if i < len(h):
            extrapolated = clean + (clean - previous) * (h[i] / (2 * h[i - 1]))
    return clean  # The last step goes to σ = 0, where the sample is the prediction.


def _multistep_times(first: int, steps: int, spacing: object) -> np.ndarray:
    """Return the falling whole times at which diffusers' DPM-Solver predicts, under each `timestep_spacing`."""
    if spacing == "leading":
        return np.arange(steps, 0, -1) * (first // (steps + 1)) + 2
    if spacing == "trailing":
        return np.arange(first, 0, -first / steps).round()[:steps]
    return np.linspace(0, first - 1, steps + 1).round()[:0:-1] + 1
