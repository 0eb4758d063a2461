"""What a run says of its data, its loss and its scores, so that none of them is taken for more than it is."""

import shutil

import numpy as np
import pytest
from jobs import checkpoint, command, smoke

from icfg.training.loss_watch import LossWatch
from icfg.training.step import TrainStep


def test_the_first_lines_give_images_captions_and_epochs(data, tmp_path, capsys):
    command(*smoke(tmp_path, data))
    output = capsys.readouterr()
    first = output.out.splitlines()[0]
    assert "64 training images with 192 captions" in first and "2.5 epochs" in first and not output.err


@pytest.mark.parametrize("flags", [[], ["--dry_run"]])
def test_data_from_a_limit_trial_is_named_as_such(photos, tmp_path, capsys, flags):
    command("prepare", "--config", "smoke", "--source", photos, "--out", tmp_path / "data", "--limit", 2)
    capsys.readouterr()
    command(*smoke(tmp_path / "run", tmp_path / "data", "--train.steps", 1, *flags))
    output = capsys.readouterr()
    assert "2 training images with 4 captions" in output.out and "--limit 2" in output.err


def test_one_step_whose_loss_jumps_is_reported_although_its_row_averages_it_away(data, tmp_path, monkeypatch, capsys):
    def spiking(self, step, batch, take=TrainStep.__call__):
        statistics = take(self, step, batch)
        statistics["loss"] *= 150 if step in (13, 14) else 1
        return statistics

    monkeypatch.setattr(TrainStep, "__call__", spiking)
    command(*smoke(tmp_path, data, "--train.steps", 12))
    command(*smoke(tmp_path, data, "--train.steps", 20))
    (line,) = capsys.readouterr().err.splitlines()
    assert "the loss has jumped" in line and "step 13" in line


def test_a_noisy_loss_is_no_jump_but_a_slow_divergence_is(capsys):
    watch, random = LossWatch("denoising", []), np.random.default_rng(0)
    for step in range(1, 20_000):
        watch.add(step, {"loss": random.exponential(0.02 + 1 / step)})  # as uneven as batches of one image
    assert not capsys.readouterr().err
    for step in range(200):
        watch.add(20_000 + step, {"loss": 0.02 * 1.03**step})
    assert capsys.readouterr().err.count("the loss has jumped") == 1


def test_an_ema_that_is_mostly_its_initial_value_is_named_wherever_it_is_used(data, tmp_path, capsys):
    run = tmp_path / "run"
    for arguments in (
        smoke(run, data, "--ema.warmup", "false", "--ema.rate", 0.99, "--train.steps", 10),
        ("evaluate", run, "--evaluation.samples", 4),
        ("sample", "--checkpoint", run, "--weights", "ema", "--prompt", "a", "--out", tmp_path / "out"),
        ("convert", "export", run, "--weights", "ema", "--out", tmp_path / "export"),
        ("sample", "--checkpoint", tmp_path / "export", "--prompt", "a", "--out", tmp_path / "out"),
    ):
        command(*arguments)
        assert "is still 90% its initial value" in capsys.readouterr().err  # 0.99 ** 10
    assert "the EMA is still 90% its initial value" in (tmp_path / "export" / "README.md").read_text()
    command("evaluate", run, "--evaluation.weights", "model")
    assert not capsys.readouterr().err
    command("report", run, "--out", tmp_path / "report.html")
    assert (tmp_path / "report.md").read_text().count("its initial value") == 2  # in the two protocols of the EMA


def test_every_use_of_an_unfinished_run_says_so(trained, data, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "sweep.yaml").write_text("grids: [{guidance.w: [1]}]")

    def uses(out):
        yield "evaluate", run
        yield "convert", "export", run, "--out", out / "export"
        yield "convert", "export", checkpoint(run, 10), "--out", out / "one"
        yield "sample", "--checkpoint", run, "--prompt", "a", "--out", out / "samples"
        yield "sweep", tmp_path / "sweep.yaml", "--checkpoint", run, "--out", out / "sweep"
        yield smoke(out / "tuned", data, "--init_from", run, "--train.steps", 1)

    for arguments in uses(tmp_path / "finished"):
        command(*arguments)
    assert not capsys.readouterr().err
    shutil.rmtree(checkpoint(run, 20))
    for arguments in uses(tmp_path / "unfinished"):
        command(*arguments)
        assert "is unfinished: its newest checkpoint is step 10 of 20" in capsys.readouterr().err
    assert "10 of 20; the run was unfinished" in (tmp_path / "unfinished" / "export" / "README.md").read_text()
