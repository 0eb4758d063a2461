import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import checkpoint, command, rows, smoke
from safetensors.torch import load_file

from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.storage.locate import load_weights
from icfg.storage.posthoc_ema import Profile, exponent, fit
from icfg.training.ema import Ema
from icfg.training.sections import EmaConfig

QUIET = ("--evaluation.every", 0, "--train.preview_every", 0, "--train.validate_every", 0)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A run with a checkpoint at each of its 40 steps."""
    folder = tmp_path_factory.mktemp("averaged")
    command(*smoke(folder, data, *QUIET, "--ema.widths", "[0.05,0.1]", "--train.steps", 40, "--train.save_every", 1))
    return folder


def profile(step, width, times):
    power = exponent(width) + 1
    return np.where(times <= step, power / step * (times / step) ** (power - 1), 0)


def test_the_exponents_are_those_of_karras_et_al():
    assert [exponent(0.05), exponent(0.1)] == pytest.approx([16.97, 6.94], abs=0.005)


@given(st.floats(0.02, 0.25), st.integers(1, 6))
def test_a_fit_reports_the_error_that_integration_finds(width, snapshots):
    stored = [Profile(100 * k, each) for k in range(1, snapshots + 1) for each in (0.05, 0.1)]
    wanted, times = Profile(100 * snapshots, width), np.arange(0.005, 100 * snapshots, 0.01)
    factors, error = fit(stored, wanted)
    exact = profile(*wanted, times)
    assert np.sqrt(np.cov(times, aweights=exact, ddof=0)) / wanted.step == pytest.approx(width, rel=1e-3)
    fitted = sum(factor * profile(*each, times) for factor, each in zip(factors, stored, strict=True))
    assert np.linalg.norm(fitted - exact) / np.linalg.norm(exact) == pytest.approx(error, abs=1e-3)


@pytest.mark.parametrize(("width", "tolerance"), [(0.05, 1e-4), (0.1, 1e-4), (0.03, 0.02), (0.07, 0.002), (0.2, 0.002)])
def test_any_width_equals_the_average_of_the_weights_of_every_step(run, width, tolerance):
    def flat(weights):
        return torch.cat([weights[name].flatten() for name in sorted(weights)]).double()

    history = torch.stack([flat(load_file(checkpoint(run, step) / "model.safetensors")) for step in range(1, 41)])
    shares = torch.from_numpy(np.diff((np.arange(41) / 40) ** (exponent(width) + 1)))
    exact = shares @ history
    assert (flat(load_weights(run, f"ema-{width}").tensors) - exact).norm() < tolerance * (history[-1] - exact).norm()


def test_the_averages_resume_exactly(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for step in range(36, 41):
        shutil.rmtree(checkpoint(copy, step))
    command("train", "--resume", copy)
    ours, theirs = (checkpoint(each, 40) / "power_averages.safetensors" for each in (copy, run))
    assert ours.read_bytes() == theirs.read_bytes()


def test_sampling_scoring_and_exports_take_a_width(run, tmp_path):
    command("convert", "export", run, "--weights", "ema-0.15", "--out", tmp_path / "export")
    command("sample", "--checkpoint", run, "--weights", "ema-0.15", "--prompt", "a circle", "--out", tmp_path / "a")
    command("sample", "--checkpoint", tmp_path / "export", "--prompt", "a circle", "--out", tmp_path / "b")
    assert (tmp_path / "a/000000.png").read_bytes() == (tmp_path / "b/000000.png").read_bytes()

    (tmp_path / "cell.yaml").write_text("grids: [{guidance.w: [1]}]")
    for name in ("ema-0.05", "ema-0.15"):
        flags = ["--checkpoint", run, "--evaluation.weights", name, "--out", tmp_path / name]
        command("sweep", tmp_path / "cell.yaml", *flags)
    (short,), (long,) = (rows(tmp_path / name / "sweep.jsonl") for name in ("ema-0.05", "ema-0.15"))
    assert short["fd_pixels"] != long["fd_pixels"] and long["protocol"]["weights"] == "ema-0.15"


def test_a_width_that_cannot_be_made_is_refused(run, trained, data, tmp_path):
    alone = shutil.copytree(checkpoint(run, 40), tmp_path / "alone")
    for place, name, message in [
        (alone, "ema-0.2", "only with an error of 60%"),
        (trained, "ema-0.1", "train with ema.widths"),
        (run, "ema-0.5", "ema-WIDTH"),
        (run, "optimizer", "ema-WIDTH"),
    ]:
        with pytest.raises(UserError, match=message):
            Pipeline.from_pretrained(place, weights=name)
    with pytest.raises(UserError, match=r"needs ema\.widths"):
        command(*smoke(tmp_path / "run", data, "--evaluation.weights", "ema-0.1"))


def test_the_averages_go_by_the_names_of_the_state_dict():
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = torch.nn.Linear(1, 1, bias=False)

        def state_dict(self):  # As the adapter of Stable Diffusion does, it renames its weights.
            return {name.upper(): tensor for name, tensor in super().state_dict().items()}

    network = Tied()
    ema = Ema(EmaConfig(widths=(0.1,)), network)
    network.first.weight.data.fill_(3)
    ema.update(1)
    assert ema.power_averages() == {"0.1/FIRST.WEIGHT": 3, "0.1/SECOND.WEIGHT": 3}
