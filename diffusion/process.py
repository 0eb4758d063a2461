"""The diffusion process: lines 6 to 9 of Algorithm 1, and the way from the network's output back to x₀ and ε.

Every process is x_t = α_t x₀ + σ_t ε, with t from 0 (the image) to 1000 (noise).
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol

from icfg.runtime.errors import require
from icfg.runtime.registry import Registry

if TYPE_CHECKING:  # Settings load without torch.
    import torch
    from torch import Tensor

TIMESTEPS = 1000
_LOG_ALPHAS: dict["torch.device", "Tensor"] = {}  # torch.compile reads a dictionary, but not a functools.cache.


class NoiseLevel(NamedTuple):
    """The times of a batch, (batch,), with their α and σ, each shaped (batch, 1, 1, 1)."""

    t: "Tensor"
    alpha: "Tensor"
    sigma: "Tensor"


class Process(Protocol):
    """What the network sees and predicts. Only `target` must be written; the defaults are Stable Diffusion's."""

    # The settings that do not change what the weights mean, so that `init_from` and `branch_from` may change them.
    training_settings: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def target(self, x0: "Tensor", noise: "Tensor", level: NoiseLevel) -> "Tensor":
        """Return what the network should predict. It must be linear in `x0` and `noise`."""

    def sample_time(self, uniform: "Tensor") -> "Tensor":
        """Turn draws from [0, 1) into training times."""
        return uniform_times(uniform)

    def alpha_sigma(self, t: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Return α_t and σ_t, with the shape, type and device of `t`. Between whole times, log α is linear."""
        import torch

        if t.dtype == torch.float64:  # The solvers plan their steps in float64.
            from icfg.diffusion.schedule import alpha_sigma

            alpha, sigma = alpha_sigma(t.cpu().numpy())
            return t.new_tensor(alpha), t.new_tensor(sigma)
        table = _log_alphas(t.device)
        below = t.long().clamp(max=TIMESTEPS - 1)
        log_alpha = table[below].lerp(table[below + 1], t - below)
        return log_alpha.exp(), (-(2 * log_alpha).expm1()).sqrt()

    def noise_level(self, t: "Tensor") -> NoiseLevel:
        t = t if t.is_floating_point() else t.float()
        alpha, sigma = self.alpha_sigma(t)
        return NoiseLevel(t, alpha[:, None, None, None], sigma[:, None, None, None])

    def add_noise(self, x0: "Tensor", noise: "Tensor", level: NoiseLevel) -> "Tensor":
        return level.alpha * x0 + level.sigma * noise

    def to_noise(self, output: "Tensor", x_t: "Tensor", level: NoiseLevel) -> "Tensor":
        """Return the ε that a prediction stands for, by solving output = a x₀ + b ε and x_t = α x₀ + σ ε."""
        a, b = _target_coefficients(self, level)
        return (level.alpha * output - a * x_t) / (level.alpha * b - level.sigma * a)

    def to_clean(self, output: "Tensor", x_t: "Tensor", level: NoiseLevel) -> "Tensor":
        """Return the x₀ that a prediction stands for, from the same two equations."""
        a, b = _target_coefficients(self, level)
        return (b * x_t - level.sigma * output) / (level.alpha * b - level.sigma * a)


PROCESSES: Registry[Process] = Registry(Process)


@PROCESSES.register("noise")
@dataclass(frozen=True)
class NoisePrediction(Process):
    """The network predicts ε, as in the paper."""

    def target(self, x0: "Tensor", noise: "Tensor", level: NoiseLevel) -> "Tensor":
        return noise

    def to_noise(self, output: "Tensor", x_t: "Tensor", level: NoiseLevel) -> "Tensor":
        return output


@PROCESSES.register("velocity")
@dataclass(frozen=True)
class VelocityPrediction(Process):
    """The network predicts the velocity α ε − σ x₀ (Salimans and Ho, 2022)."""

    def target(self, x0: "Tensor", noise: "Tensor", level: NoiseLevel) -> "Tensor":
        return level.alpha * noise - level.sigma * x0

    def to_noise(self, output: "Tensor", x_t: "Tensor", level: NoiseLevel) -> "Tensor":
        return level.alpha * output + level.sigma * x_t


@PROCESSES.register("flow", replaceable=True)
@dataclass(frozen=True)
class FlowMatching(Process):
    """Flow matching on a straight path (Lipman et al., 2023; Liu et al., 2023). The network predicts ε − x₀.

    Args:
        times: The distribution of training times. logit_normal favours the middle of the path (Esser et al., 2024).
        logit_mean: The mean of logit_normal's logit. Below 0, it favours less noise.
    """

    training_settings = ("times", "logit_mean")

    times: Literal["uniform", "logit_normal"] = "uniform"
    logit_mean: float = 0.0

    def __post_init__(self) -> None:
        require(abs(self.logit_mean) <= 5, f"model.logit_mean must lie in [-5, 5], not {self.logit_mean}")
        require(self.times == "logit_normal" or not self.logit_mean, "model.logit_mean needs model.times logit_normal")

    def target(self, x0: "Tensor", noise: "Tensor", level: NoiseLevel) -> "Tensor":
        return noise - x0

    def sample_time(self, uniform: "Tensor") -> "Tensor":
        if self.times == "uniform":
            return TIMESTEPS * (1 - uniform)
        return TIMESTEPS * (self.logit_mean - _normal_quantile(uniform)).sigmoid()

    def alpha_sigma(self, t: "Tensor") -> tuple["Tensor", "Tensor"]:
        return (TIMESTEPS - t) / TIMESTEPS, t / TIMESTEPS

    def to_noise(self, output: "Tensor", x_t: "Tensor", level: NoiseLevel) -> "Tensor":
        return x_t + level.alpha * output


def uniform_times(uniform: "Tensor") -> "Tensor":
    """Turn draws from [0, 1) into the whole times 1 to 1000, all equally likely."""
    return (uniform * TIMESTEPS).floor().clamp(max=TIMESTEPS - 1) + 1


def noise_error(process: Process, output: "Tensor", target: "Tensor", level: NoiseLevel) -> "Tensor":
    """Return each image's mean squared error in ε, whatever the network predicts."""
    ones = level.alpha.new_ones(level.alpha.shape)
    slope = process.to_noise(ones, 0 * ones, level).flatten()  # How far ε moves for each unit of the output.
    return (output - target).square().mean(dim=(1, 2, 3)) * slope**2


def check_process(process: Process, name: str) -> None:
    """Refuse a process whose methods contradict each other. It would train without a fault, and sample wrongly."""
    import torch

    t = process.sample_time(torch.linspace(0.01, 0.99, 9))
    require(
        1 < t.max() <= TIMESTEPS and t.min() >= 0,
        f"the process {name} must draw times on the scale from 0 (the image) to {TIMESTEPS} (noise)",
    )
    level = process.noise_level(torch.linspace(0.1, 0.9, 9) * TIMESTEPS)
    require(
        ((level.alpha / level.sigma).flatten().diff() < 0).all(),
        f"in the process {name}, α/σ must fall from t = 0 (the image) to t = {TIMESTEPS} (noise)",
    )
    x0, noise = torch.randn(2, 9, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    x_t, target = process.add_noise(x0, noise, level), process.target(x0, noise, level)
    for method, expected in (("to_noise", noise), ("to_clean", x0)):
        require(
            torch.allclose(getattr(process, method)(target, x_t, level), expected, atol=1e-2),
            f"in the process {name}, {method} does not undo target and add_noise; "
            "the target must be linear in x0 and the noise, and x_t must be α x0 + σ ε",
        )


def _normal_quantile(share: "Tensor") -> "Tensor":
    """Return the standard normal's quantiles to within 0.0005, by formula 26.2.23 of Abramowitz and Stegun.

    torch's erfinv and ndtri would compile a kernel with NVRTC at their first call on CUDA.
    """
    t = (-2 * share.minimum(1 - share).clamp(min=1e-8).log()).sqrt()
    above = 2.515517 + t * (0.802853 + t * 0.010328)
    below = 1 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    return (t - above / below).copysign(share - 0.5)


def _target_coefficients(process: Process, level: NoiseLevel) -> tuple["Tensor", "Tensor"]:
    """Return a and b such that the target is a x₀ + b ε."""
    ones = level.alpha.new_ones(level.alpha.shape)
    return process.target(ones, 0 * ones, level), process.target(0 * ones, ones, level)


def _log_alphas(device: "torch.device") -> "Tensor":
    """Return log α at the whole times. It stays on the device, since a copy at each step would make the host wait."""
    if device not in _LOG_ALPHAS:
        import numpy as np
        import torch

        from icfg.diffusion.schedule import alpha_sigma

        alpha, _ = alpha_sigma(np.arange(TIMESTEPS + 1))
        with torch.inference_mode(False):
            _LOG_ALPHAS[device] = torch.tensor(np.log(alpha)).float().to(device)
    return _LOG_ALPHAS[device]
