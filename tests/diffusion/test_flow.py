"""Flow matching and its solvers, against closed forms for Gaussian data."""

import numpy as np
import pytest
import scipy.stats
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from jobs import command, rows, smoke

from icfg.diffusion import Guidance, SamplerConfig
from icfg.diffusion.denoiser import Denoiser
from icfg.diffusion.guidance import guide
from icfg.diffusion.process import FlowMatching, NoisePrediction, check_process
from icfg.pipeline import Pipeline

MEAN, DEVIATION = 0.7, 0.5


def exact_velocity(x, s, mean=MEAN):
    """E[ε − x₀ | x] for x₀ from N(mean, DEVIATION²), at the share s of the way to noise."""
    variance = (1 - s) ** 2 * DEVIATION**2 + s**2
    return (s - (1 - s) * DEVIATION**2) / variance * (x - (1 - s) * mean) - mean


def sample(noise, solver, steps, velocity=exact_velocity, **options):
    flow = FlowMatching()

    def predict(x, t, progress):
        return flow.to_noise(velocity(x, t.view(-1, 1, 1, 1) / 1000), x, flow.noise_level(t))

    return Denoiser(predict, flow, noise).sample(SamplerConfig(solver, steps, options=options))


def error(solver, steps):
    """The exact flow keeps the standard score of x. Sampling starts at s = 0.999."""
    noise = torch.linspace(-2, 2, 8, dtype=torch.float64).view(2, 1, 2, 2)
    start = noise * np.hypot(0.001, 0.999)
    exact = MEAN + DEVIATION * (start - 0.001 * MEAN) / np.hypot(0.001 * DEVIATION, 0.999)
    return float((sample(noise, solver, steps) - exact).abs().max())


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2)])
def test_a_solver_converges_to_the_exact_flow_at_its_order(solver, order):
    assert np.log2(error(solver, 100) / error(solver, 200)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("solver", ["euler", "heun", "dpmpp_2m", "uvit"])
def test_every_deterministic_solver_of_ours_follows_the_flow(solver):
    assert error(solver, 200) < 0.01


def test_euler_is_diffusers_on_the_same_grid():
    def velocity(x, s):
        return (x + 3 * s).sin() - x

    noise = torch.randn(2, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    scheduler, x = FlowMatchEulerDiscreteScheduler(), noise * np.hypot(0.001, 0.999)
    scheduler.set_timesteps(sigmas=np.linspace(0.999, 0, 8)[:-1].tolist())
    for t in scheduler.timesteps:
        x = scheduler.step(velocity(x, t / 1000), t, x).prev_sample
    torch.testing.assert_close(sample(noise, "euler", 7, velocity), x, atol=2e-4, rtol=0)


@pytest.mark.parametrize("stochasticity", [0.3, 1.0, 3.0])
def test_the_sde_ends_at_the_data_distribution_and_forgets_its_start_at_the_exact_rate(stochasticity):
    noise = torch.randn(2, 1, 100, 100, generator=torch.Generator().manual_seed(0))
    x0 = sample(noise, "sde", 500, stochasticity=stochasticity).flatten()
    assert scipy.stats.kstest(x0, scipy.stats.norm(MEAN, DEVIATION).cdf).statistic < 0.015
    # The standard score is an Ornstein–Uhlenbeck process, whose rate is η s over the variance of x.
    s = np.linspace(0, 1, 10_001)
    expected = np.exp(-np.trapezoid(stochasticity * s / ((1 - s) ** 2 * DEVIATION**2 + s**2), s))
    assert np.corrcoef(x0, noise.flatten())[0, 1] == pytest.approx(expected, abs=0.02)


def test_an_images_sde_noise_does_not_depend_on_its_batch():
    noise = torch.randn(3, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(sample(noise, "sde", 10)[1:2], sample(noise[1:2], "sde", 10))


@pytest.mark.parametrize(("solver", "tolerance"), [("euler", 0.02), ("heun", 0.005)])
def test_the_solvers_serve_stable_diffusions_schedule_too(solver, tolerance):
    def marginal(t):
        alpha, sigma = denoiser.alpha_sigma(t)
        return alpha * MEAN, np.hypot(alpha * DEVIATION, sigma), sigma

    def predict(x, t, progress):
        centre, spread, sigma = marginal(float(t[0]))
        return sigma * (x - centre) / spread**2

    noise = torch.linspace(-1.5, 1.5, 8).reshape(2, 1, 2, 2)
    denoiser = Denoiser(predict, NoisePrediction(), noise)
    centre, spread, _ = marginal(1000)
    expected = MEAN + DEVIATION * (noise - centre) / spread
    torch.testing.assert_close(denoiser.sample(SamplerConfig(solver, 400)), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("guidance", "mean"),
    [
        (Guidance(w=2), 3.0),
        (Guidance(w=0, beta=1.5), 2.25),
        (Guidance(w=1, v=0.5), 2.5),
        (Guidance(w=1, beta=2, away_from=1), 7.0),
    ],
)
def test_guidance_of_a_flow_moves_the_mean_as_its_stencil_says(guidance, mean):
    """The data at scale β has the mean β², so its first and second divided differences are 1."""
    flow, noise = FlowMatching(), torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1)

    def predict(z, t, scales):
        means = torch.tensor(scales).square().repeat_interleave(2).view(-1, 1, 1, 1)
        return flow.to_noise(exact_velocity(z, t.view(-1, 1, 1, 1) / 1000, means), z, flow.noise_level(t))

    denoiser = Denoiser(lambda z, t, progress: guide(predict, guidance.stencil(progress), z, t), flow, noise)
    torch.testing.assert_close(denoiser.sample(SamplerConfig("heun", 50)), mean + DEVIATION * noise, atol=0.01, rtol=0)


def test_training_times_have_their_distributions():
    uniform = torch.arange(1000) / 1000
    for times in ("uniform", "logit_normal"):
        check_process(FlowMatching(times), "flow")
    assert FlowMatching().sample_time(uniform).tolist() == pytest.approx(np.arange(1000, 0, -1), abs=1e-3)
    shares = FlowMatching("logit_normal").sample_time(uniform).double() / 1000
    np.testing.assert_allclose(scipy.stats.norm.sf(shares.logit()), uniform, atol=2e-4)


@pytest.mark.parametrize("policy", ["icfg", "cfg", "proportional"])
def test_a_flow_trains_under_each_policy_and_counts_its_network_evaluations(policy, data, tmp_path):
    flags = ["--model.prediction", "flow", "--sampler.solver", "heun", "--policy.name", policy, "--train.steps", 10]
    command(*smoke(tmp_path, data, *flags, "--guidance.v", 0))
    assert rows(tmp_path / "evaluations.jsonl")[-1]["network_evaluations"] == 2 * (2 * 6 - 1)
    pipeline = Pipeline.from_pretrained(tmp_path)
    euler, sde = (pipeline("a red circle", solver=solver)[0].tobytes() for solver in ("euler", "sde"))
    assert euler != sde
    assert pipeline("a red circle", solver="sde", solver_settings={"stochasticity": 0})[0].tobytes() == euler
