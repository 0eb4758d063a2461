import pytest
import torch
from diffusers import DDPMScheduler
from hypothesis import given
from hypothesis import strategies as st

from icfg.diffusion import PolicyConfig
from icfg.diffusion.cone import cone
from icfg.diffusion.process import PROCESSES, noise_error


@pytest.mark.parametrize(
    ("name", "expected"), [("icfg", [2, 1, 0.5]), ("cfg", [1, 1, 1]), ("proportional", [0.5, 1, 2])]
)
def test_policies(name, expected):
    beta, bounded = PolicyConfig(name).scales(
        torch.tensor([0.125, 0.25, 0.5, 0.25]), 0.25, torch.tensor([0.1, 0.5, 0.9, 0.09])
    )
    assert beta.tolist() == [*expected, 0]
    assert not bounded.any()


@given(st.floats(-1, 1, width=32), st.sampled_from(["icfg", "proportional"]))
def test_beta_stays_in_bounds_and_a_negative_r_is_the_worst_match(r, name):
    beta, bounded = PolicyConfig(name, bounds=(0.5, 2)).scales(torch.tensor([r]), 0.25, torch.ones(1))
    assert 0.5 <= beta <= 2
    if r < 0.12:
        assert bounded and beta == (2 if name == "icfg" else 0.5)


def test_the_cone_is_exact_at_its_ends_and_linear_between():
    torch.manual_seed(0)
    c, c0 = torch.randn(3, 5, 4).half(), torch.randn(1, 5, 4).half()
    scaled = cone(c, c0, torch.tensor([0.0, 1.0, 1.4]))
    assert torch.equal(scaled[0], c0[0].float()) and torch.equal(scaled[1], c[1].float())
    torch.testing.assert_close(scaled[2], 1.4 * c[2].float() - 0.4 * c0[0].float())


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
def test_the_process_agrees_with_diffusers(prediction):
    torch.manual_seed(0)
    theirs = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    x0, noise, t = torch.randn(3, 2, 4, 4), torch.randn(3, 2, 4, 4), torch.tensor([1, 400, 1000])
    x_t = theirs.add_noise(x0, noise, t - 1)
    target = noise if prediction == "noise" else theirs.get_velocity(x0, noise, t - 1)
    process = PROCESSES.entries[prediction]()
    level = process.noise_level(t.float())
    torch.testing.assert_close(process.add_noise(x0, noise, level), x_t, atol=1e-4, rtol=0)
    torch.testing.assert_close(process.target(x0, noise, level), target, atol=1e-4, rtol=0)
    error = (process.to_noise(x_t, x_t, level) - noise).square().mean(dim=(1, 2, 3))
    torch.testing.assert_close(noise_error(process, x_t, target, level), error, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(process.to_noise(target, x_t, level), noise, atol=1e-4, rtol=0)
    torch.testing.assert_close(process.to_clean(target, x_t, level), x0, atol=1e-3, rtol=0)
