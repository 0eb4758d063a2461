import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler

from icfg.diffusion import SamplerConfig, solve
from icfg.diffusion.denoiser import Denoiser
from icfg.diffusion.process import NoisePrediction
from icfg.diffusion.schedule import alpha_sigma
from icfg.runtime.errors import UserError

SOLVERS = ["uvit", "dpmpp_2m", "unipc", "pndm", "ddim"]


@pytest.mark.parametrize("steps", [9, 10, 50])
def test_the_default_solver_reproduces_the_official_one(reference_values, steps):
    def predict(x, t):
        return x * (t[:, None] / 1000).sqrt() + 0.1 * (x + t[:, None] / 200).sin()

    values = reference_values["solver"]
    result = solve(predict, torch.tensor([values["noise"]]), steps=steps)
    assert result[0].tolist() == pytest.approx(values["result"][str(steps)], abs=2e-5)


def test_the_schedule_is_stable_diffusions_counted_from_one():
    theirs = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear").alphas_cumprod
    alpha, sigma = alpha_sigma(np.arange(1, 1001))
    np.testing.assert_allclose(alpha**2, theirs, rtol=1e-5)
    np.testing.assert_allclose(alpha**2 + sigma**2, 1)


@pytest.mark.parametrize(("solver", "tolerance"), [*zip(SOLVERS, [5e-3, 2e-2, 2e-2, 1e-2, 3e-2], strict=True)])
def test_gaussian_data_follows_the_closed_form(solver, tolerance):
    """For data N(μ, s²) the flow keeps (x − α μ) / √(α² s² + σ²) constant."""
    mean, deviation, times = 0.7, 0.8, []

    def marginal(t):
        alpha, sigma = map(float, alpha_sigma(t))
        return alpha * mean, (alpha**2 * deviation**2 + sigma**2) ** 0.5, sigma

    def predict(x, t):
        times.append(float(t[0]))
        centre, spread, sigma = marginal(times[-1])
        return sigma * (x - centre) / spread**2

    noise = torch.linspace(-1.5, 1.5, 8).reshape(2, 1, 2, 2)
    result = solve(predict, noise, steps=100, solver=solver)
    (start, start_spread, _), (end, end_spread, _) = marginal(times[0]), marginal(1)
    torch.testing.assert_close(result, end + end_spread * (noise - start) / start_spread, atol=tolerance, rtol=0)
    assert 990 < times[0] <= 1000 and min(times) >= 1


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("steps", [2, 3, 7, 20])
def test_each_solver_tells_guidance_its_progress(solver, steps):
    calls = []

    def predict(x, t, progress):
        assert t.shape == (3,) and t.is_floating_point()
        calls.append(progress)
        return x

    Denoiser(predict, NoisePrediction(), torch.ones(3, 1, 2, 2)).sample(SamplerConfig(solver, steps))
    done = [0, 1, *range(1, steps)] if solver == "pndm" else range(steps)
    assert calls == [step / steps for step in done]


@pytest.mark.parametrize(("solver", "steps"), [("uvit", 0), ("ddim", 600), ("leapfrog", 10)])
def test_impossible_requests_are_refused(solver, steps):
    with pytest.raises(UserError, match="sampler"):
        solve(lambda x, t: x, torch.ones(1, 1), steps, solver)


@pytest.mark.parametrize("spacing", ["linspace", "leading", "trailing"])
@pytest.mark.parametrize("steps", [1, 2, 3, 10, 15, 50, 250])
def test_dpmpp_2m_is_diffusers(steps, spacing):
    def predict(x, t):
        return x * (t[:, None] / 1000).sqrt() + 0.1 * (x + t[:, None] / 200).sin()

    x = noise = torch.randn(2, 5, generator=torch.Generator().manual_seed(0))
    schedule = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    scheduler = DPMSolverMultistepScheduler(**schedule, timestep_spacing=spacing)
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps:
        x = scheduler.step(predict(x, torch.full((2,), t + 1.0)), t, x).prev_sample
    denoiser = Denoiser(lambda x, t, progress: predict(x, t), NoisePrediction(), noise, {"timestep_spacing": spacing})
    ours = denoiser.sample(SamplerConfig("dpmpp_2m", steps))
    torch.testing.assert_close(ours, x, atol=1e-4, rtol=1e-4)
