import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from jobs import checkpoint
from PIL import Image

from icfg.diffusion import Guidance, SamplerConfig, solve
from icfg.diffusion.schedule import alpha_sigma
from icfg.experiments.theorem import CONDITIONAL, LEVELS, UNCONDITIONAL, Mixture, guided_quantiles, tilted_quantiles
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.tools import figures

NORMAL = torch.special.ndtri(LEVELS)


def draw(figure, out, *flags):
    figures.main([figure, "--out", str(out), *map(str, flags)])
    return json.loads(out.with_suffix(".json").read_text())


@torch.no_grad()
def test_the_norms_are_those_along_algorithm_3s_trajectory(trained, tmp_path):
    prompt, pipeline, expected = "a $\\red$ circle", Pipeline.from_pretrained(trained), []
    c, c0 = (pipeline.text_encoder(pipeline.text_encoder.token_batch([text], 16)) for text in (prompt, ""))

    def epsilon(z, t):
        e0, e1, e2 = (pipeline.network(z, t, condition) for condition in (c0, c, 2 * c - c0))
        second = (e0 - 2 * e1 + e2) / 2
        expected.append([float(term.norm()) for term in (e1, e0, e1 - e0, second)])
        return e1 + 80 * (e1 - e0) + 0.5 * second

    solve(epsilon, pipeline.noise([4]), 6)
    flags = ("--checkpoint", trained, "--prompt", prompt, "--seed", 4, "--guidance.m", 2, "--guidance.v", 0.5)
    weak, strong = draw("norms", tmp_path / "norms.png", *flags)["trajectories"]
    assert (weak["guidance"]["w"], list(weak["norms"])) == (
        3,
        ["conditional", "unconditional", "difference", "order 2"],
    )
    assert np.transpose(list(strong["norms"].values())) == pytest.approx(np.array(expected), rel=1e-2)


def test_the_grid_has_a_column_for_each_scale_and_a_row_for_each_checkpoint_and_seed(trained, tmp_path):
    flags = ("--checkpoint", checkpoint(trained, 10), trained, "--prompt", "null", "--seeds", 3, 5, "--betas", 1, 9)
    cells = draw("inner", tmp_path / "grid.png", *flags)["cells"]
    order = [(step, seed, beta) for step in (10, 20) for seed in (3, 5) for beta in (1, 9)]
    assert [(cell["step"], cell["seed"], cell["guidance"]["beta"]) for cell in cells] == order
    last = Pipeline.from_pretrained(trained)("null", 5, guidance=Guidance(w=0, beta=9))[0]
    sheet = np.asarray(Image.open(tmp_path / "grid.png"))
    assert np.array_equal(sheet[-210:-50:10, -168:-8:10], last)


@pytest.mark.parametrize("w", [0, 1, 3])
def test_on_gaussians_both_distributions_have_their_closed_forms(w):
    s, wide = 0.5, 1.0
    pair = Mixture(((0.0, s),)), Mixture(((0.0, wide),))
    (alpha, _), (first, last) = alpha_sigma([1, 1000])[0], np.divide(*alpha_sigma([1, 1000])[::-1]) ** 2  # σ²/α²
    variance = 1 / ((1 + w) / s**2 - w / wide**2)
    shrinking = ((s**2 + first) / (s**2 + last)) ** (1 + w) / ((wide**2 + first) / (wide**2 + last)) ** w
    tilted, guided = alpha * (variance + first) ** 0.5, alpha * ((variance + last) * shrinking) ** 0.5
    assert tilted_quantiles(*pair, w, t=1) == pytest.approx(tilted * NORMAL, abs=1e-3)
    assert guided_quantiles(*pair, w, SamplerConfig(steps=500)) == pytest.approx(guided * NORMAL, abs=1e-3)
    assert guided == pytest.approx(tilted) if w == 0 else guided < 0.7 * tilted


def test_the_mixtures_noise_prediction_is_that_of_tweedies_formula():
    x, (alpha, sigma) = torch.linspace(-3, 3, 7, dtype=torch.float64), alpha_sigma(300)
    variance = alpha**2 / 4 + sigma**2
    assert UNCONDITIONAL.epsilon(x, 300) == pytest.approx(
        (x - alpha * (x * alpha / variance).tanh()) * sigma / variance
    )
    assert CONDITIONAL.epsilon(x, 300) == pytest.approx((x - alpha) * sigma / variance)


def test_on_the_mixture_guided_samples_leave_the_tilted_distribution_unless_w_is_0(tmp_path):
    plain, guided = draw("theorem", tmp_path / "theorem.png", "--strengths", 0, 1)["strengths"]
    assert plain["guided"] == pytest.approx({"mean": 1, "deviation": 0.5}, abs=1e-3)
    assert plain["distance"] < 1e-4 and guided["distance"] > 0.1


@pytest.mark.parametrize("name", ["old.png", "old.json"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists"):
        draw("theorem", tmp_path / "old.png")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("figure", "flags", "message"),
    [
        ("norms", ["--guidance.w", 2], "give --strengths"),
        ("norms", ["--guidance.beta", 0], "above 0"),
        ("norms", ["--seed", -1], "negative"),
        ("norms", ["--prompt", "b"], "once"),
        ("inner", ["--guidance.beta", 2], "give --betas"),
        ("inner", ["--betas", "nan"], "finite"),
        ("inner", ["--seeds", *range(17)], "up to 16"),
        ("seven", [], "invalid choice: 'seven'"),
    ],
)
def test_senseless_requests_are_refused(trained, tmp_path, figure, flags, message):
    with pytest.raises(UserError, match=message):
        draw(figure, tmp_path / "out.png", "--checkpoint", trained, "--prompt", "a", *flags)
    assert not any(tmp_path.iterdir())


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from icfg.tools.figures import main; main(['inner', '--help'])"
    assert "--betas" in subprocess.check_output([sys.executable, "-c", code], text=True)
