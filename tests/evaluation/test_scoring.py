import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from jobs import Job, checkpoint, command, flip_a_bit, rows, smoke, steps, tensor_bytes, wait_for

from icfg.datasets.loader import Examples
from icfg.datasets.manifest import Dataset
from icfg.evaluation import frechet_distance
from icfg.evaluation.extractors import Thumbnails
from icfg.evaluation.reference import Reference
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.toy import scenes


@pytest.fixture
def unscored(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "evaluations.jsonl").unlink()
    return run


def test_the_tool_gives_the_scores_that_training_logged_and_gives_them_once(trained, unscored):
    for _ in range(2):
        command("evaluate", unscored)
    assert rows(unscored / "evaluations.jsonl") == rows(trained / "evaluations.jsonl")
    protocol = rows(trained / "evaluations.jsonl")[0]["protocol"]
    assert (protocol["weights"], protocol["samples"], protocol["guidance"]["w"]) == ("ema", 16, 1)
    assert (unscored / "scores.png").exists()


@pytest.mark.parametrize("flags", [("--guidance.w", 3), ("--evaluation.weights", "model"), ("--evaluation.seed", 1)])
def test_another_protocol_gets_its_own_rows(unscored, flags):
    command("evaluate", unscored)
    command("evaluate", unscored, *flags)
    first, _, other, _ = rows(unscored / "evaluations.jsonl")
    assert first["step"] == other["step"]
    assert first["protocol"] != other["protocol"] and first["fd_pixels"] != other["fd_pixels"]


@pytest.mark.parametrize(("processes", "batch_size"), [(1, 3), (2, 5), (2, 100)])
def test_scores_do_not_depend_on_batch_size_or_process_count(trained, unscored, tmp_path, processes, batch_size):
    Job(("evaluate", unscored, "--evaluation.batch_size", batch_size), tmp_path / "log", processes).succeed()
    ours, theirs = ([row["fd_pixels"] for row in rows(run / "evaluations.jsonl")] for run in (unscored, trained))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_the_jackknife_leaves_out_every_tenth_image(unscored, data):
    command("evaluate", unscored, "--evaluation.samples", 20)
    examples = Examples(Dataset(data).split("val"), 0)
    kept = [n for n in range(20) if n % 10 != 3]
    images = Pipeline.from_pretrained(unscored)([examples.caption(n) for n in kept], seed=kept)
    features = Thumbnails()(torch.tensor(np.stack(images)).permute(0, 3, 1, 2)).double()
    real = Reference.read(data / "statistics" / "pixels.safetensors").tensors
    expected = frechet_distance(features.mean(dim=0), features.T.cov(), real["mean"], real["covariance"])
    assert rows(unscored / "evaluations.jsonl")[-1]["jackknife"]["fd_pixels"][3] == pytest.approx(expected, rel=1e-4)


def test_two_watchers_follow_a_live_run_and_score_each_checkpoint_once(data, tmp_path):
    run = tmp_path / "run"
    flags = ["--train.steps", 120, "--train.keep", 1, "--evaluation.every", 0, "--train.preview_every", 0]
    trainer = Job(smoke(run, data, *flags), tmp_path / "log")
    wait_for((run / "config.yaml").exists)
    watchers = [Job(("evaluate", run, "--watch", "--poll_seconds", 0.05), tmp_path / f"log{n}") for n in range(2)]
    for job in (trainer, *watchers):
        assert "warning" not in job.succeed()
    assert sorted(row["step"] for row in rows(run / "evaluations.jsonl")) == list(range(10, 121, 10))


def test_an_evaluation_that_fails_on_one_rank_ends_nothing_and_is_made_up_for(data, tmp_path):
    run = tmp_path / "run"
    output = Job(smoke(run, data), tmp_path / "log", 2, failing_evaluation_in=1).succeed()
    assert "was not scored: ZeroDivisionError" in output
    assert steps(run) == [10, 20] and not (run / "evaluations.jsonl").exists()
    before = tensor_bytes(run, 20)
    command(*smoke(run, data))
    assert [row["step"] for row in rows(run / "evaluations.jsonl")] == [10, 20] and tensor_bytes(run, 20) == before


def test_a_damaged_checkpoint_is_named_and_the_others_are_scored(unscored, capsys):
    flip_a_bit(checkpoint(unscored, 10) / "ema.safetensors")
    with pytest.raises(UserError, match="1 of the checkpoints"):
        command("evaluate", unscored)
    assert "step-000000010/ema.safetensors is damaged" in capsys.readouterr().err
    assert [row["step"] for row in rows(unscored / "evaluations.jsonl")] == [20]


@pytest.mark.parametrize("key", ["resolution", "extractor", "extractor weights", "crop", "images"])
def test_statistics_of_another_origin_are_refused_by_name(data, unscored, tmp_path, key):
    path = shutil.copytree(data, tmp_path / "data") / "statistics" / "pixels.safetensors"
    reference = Reference.read(path)
    replace(reference, origin={**reference.origin, key: "other"}).write(path)
    with pytest.raises(UserError, match=f"{key}: other →"):
        command("evaluate", unscored, "--data.path", tmp_path / "data")
    flip_a_bit(path)
    with pytest.raises(UserError, match="damaged"):
        command("evaluate", unscored, "--data.path", tmp_path / "data")


def test_accuracy_requires_toy_data(unscored, photos, tmp_path):
    command("prepare", "--config", "smoke", "--source", photos, "--out", tmp_path / "data")
    with pytest.raises(UserError, match="only be taken on the toy data set"):
        command("evaluate", unscored, "--data.path", tmp_path / "data", "--evaluation.metrics", "[accuracy]")


def test_accuracy_is_one_for_true_scenes(unscored, monkeypatch):
    def perfect(self, prompts, noise):
        images = [scenes.draw(scenes.Scene.parse(prompt), np.random.default_rng(0), 16) for prompt in prompts]
        return torch.tensor(np.stack(images)).permute(0, 3, 1, 2)

    command("evaluate", unscored, "--evaluation.metrics", "[accuracy]")
    monkeypatch.setattr(Pipeline, "generate", perfect)
    command("evaluate", unscored, "--evaluation.metrics", "[accuracy]", "--evaluation.seed", 1)
    assert [row["accuracy"] for row in rows(unscored / "evaluations.jsonl")] == [0, 0, 1, 1]
