"""Guidance away from an earlier checkpoint, or from a scale that stands for a poor match."""

import shutil

import pytest
import torch
from jobs import checkpoint, command, rows, smoke

from icfg.diffusion import Guidance, solve
from icfg.diffusion.guidance import Earlier
from icfg.models.autoencoder import to_uint8
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError


def test_the_stencils():
    assert Guidance(w=2, earlier_step=5).stencil() == {1: 3, Earlier(1): -2}
    assert Guidance(w=2, earlier_step=5, away_from=0).stencil() == {1: 3, Earlier(0): -2}
    assert Guidance(w=2, beta=0.9, away_from=1.2).stencil() == {0.9: 3, 1.2: -2}
    assert Guidance(w=2, earlier_step=5, interval=(0.5, 1)).stencil(0.2) == {1: 1}
    assert list(Guidance(v=0.25, earlier_step=5).stencil()) == [0, 1, 1.1, Earlier(1)]


@pytest.mark.parametrize(("away_from", "their_prompts"), [(None, ["a red circle", "a square"]), (0, ["", ""])])
@torch.no_grad()
def test_autoguidance_equals_the_formula_on_two_networks(trained, away_from, their_prompts):
    late, early = (Pipeline.from_pretrained(checkpoint(trained, step)) for step in (20, 10))
    prompts, noise = ["a red circle", "a square"], late.noise([0, 1])
    ours, theirs = (late.text_encoder(late.text_encoder.token_batch(each, 16)) for each in (prompts, their_prompts))
    expected = solve(lambda x, t: 2.5 * late.network(x, t, ours) - 1.5 * early.network(x, t, theirs), noise, steps=6)
    images = late.generate(prompts, noise, Guidance(w=1.5, earlier_step=10, away_from=away_from))
    assert (images.int() - to_uint8(expected).int()).abs().max() <= 1
    assert late.network_evaluations == 12
    assert not images.equal(late.generate(prompts, noise, Guidance(w=1.5)))


def test_scoring_takes_the_checkpoints_after_the_guide(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    command("evaluate", run, "--guidance.earlier_step", 10)
    *_, plain, guided = rows(run / "evaluations.jsonl")
    assert (plain["step"], guided["step"], guided["protocol"]["guidance"]["earlier_step"]) == (20, 20, 10)
    assert plain["fd_pixels"] != guided["fd_pixels"]


def test_a_guide_that_is_not_there_is_refused(trained, data, tmp_path):
    sampling = ["--prompt", "a circle", "--out", tmp_path / "images", "--guidance.earlier_step"]
    with pytest.raises(UserError, match="before step 20 are: 10"):
        command("sample", "--checkpoint", trained, *sampling, 20)
    command("convert", "export", trained, "--out", tmp_path / "export")
    with pytest.raises(UserError, match="lie in a run"):
        command("sample", "--checkpoint", tmp_path / "export", *sampling, 10)
    with pytest.raises(UserError, match="for a finished run"):
        command(*smoke(tmp_path / "run", data, "--guidance.earlier_step", 10))


def test_earlier_weights_select_guiding_network(data, tmp_path):
    command(*smoke(tmp_path, data, "--ema.widths", "[0.05, 0.1]", "--ema.rate", 0.5, "--evaluation.every", 0))
    late = Pipeline.from_pretrained(tmp_path)
    noise, states = late.noise([0]), late.text_encoder(late.text_encoder.token_batch(["a red circle"], 16))
    images = {}
    for name in ("ema", "model", "ema-0.07"):
        early = Pipeline.from_pretrained(tmp_path, step=10, weights=name).network
        expected = solve(lambda x, t, early=early: 4 * late.network(x, t, states) - 3 * early(x, t, states), noise, 6)
        images[name] = late.generate(["a red circle"], noise, Guidance(w=3, earlier_step=10, earlier_weights=name))
        assert (images[name].int() - to_uint8(expected).int()).abs().max() <= 1
    assert len({image.numpy().tobytes() for image in images.values()}) == 3
    assert late.generate(["a red circle"], noise, Guidance(w=3, earlier_step=10)).equal(images["ema"])


def test_protocol_without_earlier_weights_equals_default(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    command("evaluate", run, "--guidance.earlier_step", 10)
    path = run / "evaluations.jsonl"
    path.write_text(path.read_text().replace(', "earlier_weights": null', ""))
    assert "earlier_weights" not in path.read_text()
    command("evaluate", run, "--guidance.earlier_step", 10)
    command("evaluate", run, "--guidance.earlier_step", 10, "--guidance.earlier_weights", "ema")
    assert [row["protocol"]["guidance"].get("earlier_weights") for row in rows(path)] == [None, None, None, "ema"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["best", "--guidance.earlier_step", 10], "guidance.earlier_weights must be model, ema"),
        (["ema"], "requires guidance.earlier_step"),
        (["ema-0.07", "--guidance.earlier_step", 10], "train with ema.widths"),
    ],
)
def test_invalid_earlier_weights_are_refused(trained, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        command(
            "sample", "--checkpoint", trained, "--prompt", "a", "--out", tmp_path, "--guidance.earlier_weights", *flags
        )
