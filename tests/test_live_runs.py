"""Jobs that share a run: one saves, prunes or scores while another reads. Each test picks the worst moment."""

import os
import shutil
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
from jobs import Job, checkpoint, command, rows, smoke, steps, tensor_bytes

from icfg.evaluation.evaluator import Evaluator
from icfg.pipeline import Pipeline
from icfg.runtime.sections import stored_form
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.locate import load_weights
from icfg.storage.run import Run
from icfg.training.config_files import load_config
from icfg.training.pruning import prune


@pytest.fixture
def live(trained, tmp_path):
    """A run at step 10, with no score yet."""
    run = shutil.copytree(trained, tmp_path / "run")
    checkpoint(run, 20).rename(run / "next")
    (run / "evaluations.jsonl").unlink()
    return run


@pytest.fixture
def advance_before(live, monkeypatch):
    """Step 20 is saved and step 10 pruned just before the first call of a method for which `concerns` holds."""

    def patch(owner, name, concerns=lambda *arguments: True):
        method = getattr(owner, name)

        def advancing(*arguments, **options):
            if concerns(*arguments) and not checkpoint(live, 20).exists():
                (live / "next").rename(checkpoint(live, 20))
                Run(live).remove(10, b"")
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, advancing)

    return patch


@pytest.mark.parametrize(
    "moment",
    [(Run, "checkpoint"), (Path, "read_bytes", lambda path: path.name == "config.json"), (Checkpoint, "reading")],
    ids=["listed", "found", "described"],
)
def test_the_newest_checkpoint_gives_way_to_a_newer_one(live, advance_before, capsys, moment):
    advance_before(*moment)
    assert load_weights(live).checkpoint.metadata.step == 20
    assert "warning" not in capsys.readouterr().err


def test_a_run_never_seems_to_have_no_checkpoint(live, monkeypatch):
    def listed_then_replaced(path, scandir=os.scandir):
        entries = list(scandir(path))
        checkpoint(live, 10).rename(checkpoint(live, 20))
        return nullcontext(entries)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", listed_then_replaced)
        assert Run(live).steps() == [10]


def test_scoring_goes_on_if_a_checkpoint_is_pruned_while_the_encoders_load(trained, live, advance_before):
    advance_before(Pipeline, "from_weights")
    command("evaluate", live)
    assert rows(live / "evaluations.jsonl") == rows(trained / "evaluations.jsonl")[1:]


@pytest.mark.parametrize("place", ["", "checkpoints/step-000000010"])
def test_a_sweep_keeps_its_checkpoint_from_the_start(trained, live, advance_before, tmp_path, place):
    advance_before(Pipeline, "from_weights")
    (tmp_path / "plan.yaml").write_text("grids:\n- {guidance.w: [1]}\n")
    command("sweep", tmp_path / "plan.yaml", "--checkpoint", live / place, "--out", tmp_path / "out")
    assert rows(tmp_path / "out" / "sweep.jsonl")[0]["fd_pixels"] == rows(trained / "evaluations.jsonl")[0]["fd_pixels"]
    assert steps(live) == [10, 20]


def test_all_processes_sample_from_one_checkpoint(trained, tmp_path):
    flags = ("sample", "--checkpoint", trained, "--prompt", "a red circle", "--repeat", 2, "--batch_size", 1, "--out")
    command(*flags, tmp_path / "one")
    Job((*flags, tmp_path / "two"), tmp_path / "log", 2, stale_listing_in=1).succeed()
    assert [row["step"] for row in rows(tmp_path / "two" / "samples.jsonl")] == [20, 20]
    assert (tmp_path / "two" / "000001.png").read_bytes() == (tmp_path / "one" / "000001.png").read_bytes()


def test_all_processes_start_from_one_checkpoint(trained, data, tmp_path):
    for name, rank in (("fresh", None), ("stale", 1)):
        arguments = smoke(tmp_path / name, data, "--init_from", trained, "--train.steps", 2, "--evaluation.every", 0)
        Job(arguments, tmp_path / "log", 2, stale_listing_in=rank).succeed()
    fresh, stale = (rows(tmp_path / name / "metrics.jsonl")[-1] for name in ("fresh", "stale"))
    assert stale["val_loss_ema"] == fresh["val_loss_ema"]
    assert tensor_bytes(tmp_path / "stale", 2) == tensor_bytes(tmp_path / "fresh", 2)


def test_a_checkpoint_is_not_pruned_while_it_is_scored(trained, live, advance_before):
    advance_before(Evaluator, "compute_scores")
    command("evaluate", live)
    assert steps(live) == [10, 20] and rows(live / "evaluations.jsonl") == rows(trained / "evaluations.jsonl")[:1]


def test_a_checkpoint_that_becomes_a_best_one_during_pruning_stays(trained, live, monkeypatch):
    (live / "next").rename(checkpoint(live, 20))
    run, row = Run(live), rows(trained / "evaluations.jsonl")[0]
    config = load_config(run.config, {"train": {"keep": 1}, "evaluation": {"metrics": []}})
    monkeypatch.setattr(run, "is_watched", lambda: run.evaluations.append(row))  # after the scores were read
    prune(run, stored_form(config))
    assert steps(live) == [10, 20]


def test_jobs_with_different_settings_do_not_take_scores_from_each_other(trained, live, data, monkeypatch):
    def score(*arguments, original=Evaluator.compute_scores):
        monkeypatch.undo()
        monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("waited for a job with other settings"))
        command("evaluate", live)
        command(*smoke(live, data, "--train.steps", 10, "--evaluation.seed", 1))
        return original(*arguments)

    monkeypatch.setattr(Evaluator, "compute_scores", score)
    command("evaluate", live, "--evaluation.seed", 2)
    assert [row["protocol"]["seed"] for row in rows(live / "evaluations.jsonl")] == [0, 1, 2]


@pytest.mark.parametrize("job", ["evaluate", "watch", "study"])
def test_a_score_is_made_up_for_if_the_job_that_was_at_it_dies(trained, data, tmp_path, monkeypatch, job):
    run, scores = shutil.copytree(trained, tmp_path / "icfg" / "seed0"), rows(trained / "evaluations.jsonl")
    (run / "evaluations.jsonl").unlink()
    (tmp_path / "plan.yaml").write_text("{config: smoke, seeds: [0], variants: {icfg: null}, samplings: {own: null}}")
    arguments = {
        "evaluate": ("evaluate", run),
        "watch": ("evaluate", run, "--watch"),
        "study": ("study", tmp_path / "plan.yaml", "--out", tmp_path, "--data.path", data),
    }
    with ExitStack() as other:
        other.enter_context(Run(run).scoring(10, scores[0]["protocol"]))
        monkeypatch.setattr(time, "sleep", lambda seconds: other.close())
        command(*arguments[job])
    assert rows(run / "evaluations.jsonl") == scores[::-1]
