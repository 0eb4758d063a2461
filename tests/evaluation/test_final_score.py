"""The score of the last checkpoint over `evaluation.final_samples` images."""

import json
import shutil
import signal

import pytest
from jobs import Job, command, rows, smoke, steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from icfg.evaluation.evaluator import Evaluator
from icfg.runtime.errors import UserError
from icfg.storage.run import Run
from icfg.storage.steps import resolve_step
from icfg.training import dry_run
from icfg.training.config_files import load_config

FINAL_FLAGS = ("--evaluation.final_samples", 44)


@pytest.fixture(scope="module")
def finished_run(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("final")
    command(*smoke(run, data, *FINAL_FLAGS, "--train.trackers", "[tensorboard]"))
    return run


@pytest.fixture
def unscored_run(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "evaluations.jsonl").unlink()
    return run


def read_rows(run):
    return rows(run / "evaluations.jsonl")


def list_steps_and_counts(run):
    return [(row["step"], row["protocol"]["samples"]) for row in read_rows(run)]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("coco256_fast", {}, (10_000, 30_000)),
        ("coco256_fast", {"samples": 10_000}, (10_000, 30_000)),
        ("coco256_fast", {"samples": 100}, (100, None)),
        ("coco256_fast", {"samples": 50_000}, (50_000, None)),
        ("coco256_fast", {"samples": 100, "final_samples": 200}, (100, 200)),
        ("flowers256", {}, (2000, None)),
        ("coco256_icfg", {}, (10_000, None)),
    ],
)
def test_changed_samples_reset_final_samples(name, overrides, expected):
    evaluation = load_config(name, {"evaluation": overrides}).evaluation
    assert (evaluation.samples, evaluation.final_samples) == expected


@pytest.mark.parametrize("count", [0, 16, 10**6 + 1])
def test_final_samples_out_of_range(count):
    with pytest.raises(UserError, match=rf"final_samples .* evaluation.samples=16 .* not {count}"):
        load_config("smoke", {"evaluation": {"final_samples": count}})


def test_final_score_equals_standalone_score(finished_run, unscored_run, trained):
    command("evaluate", unscored_run, "--step", "last", "--evaluation.samples", 44)
    assert read_rows(finished_run) == read_rows(trained) + read_rows(unscored_run)


def test_evaluate_generates_each_image_once(finished_run, unscored_run, monkeypatch, capsys):
    generated_indices, generate = [], Evaluator._generate

    def record_indices(self, indices):
        generated_indices.extend(indices)
        return generate(self, indices)

    monkeypatch.setattr(Evaluator, "_generate", record_indices)
    for _ in range(2):
        command("evaluate", unscored_run)
        assert capsys.readouterr().out.endswith("(final score, 44 samples)\n")
    assert generated_indices == [*range(16), *range(44)]
    assert read_rows(unscored_run) == read_rows(finished_run)


@pytest.mark.parametrize(("step", "expected"), [(10, [(10, 16)]), ("last", [(20, 16), (20, 44)])])
def test_step_flag_selects_final_score(unscored_run, step, expected):
    command("evaluate", unscored_run, "--step", step)
    assert list_steps_and_counts(unscored_run) == expected


def test_two_processes_with_uneven_batches(finished_run, unscored_run, tmp_path):
    Job(("evaluate", unscored_run, "--evaluation.batch_size", 17), tmp_path / "log", 2).succeed()
    for actual, expected in zip(read_rows(unscored_run), read_rows(finished_run), strict=True):
        assert actual["protocol"] == expected["protocol"]
        assert actual["fd_pixels"] == pytest.approx(expected["fd_pixels"], rel=1e-4)
    assert actual["jackknife"]["fd_pixels"] == pytest.approx(expected["jackknife"]["fd_pixels"], rel=1e-4)


def test_final_score_resumes_after_sigkill(finished_run, data, tmp_path):
    run, plugin_path = tmp_path / "run", tmp_path / "kill.py"
    plugin_path.write_text(
        "import os\n"
        "from icfg.evaluation.evaluator import Evaluator\n"
        "generate = Evaluator._generate\n"
        "Evaluator._generate = lambda self, indices: (\n"
        f"    os.kill(os.getpid(), {int(signal.SIGKILL)}) if 30 in indices else generate(self, indices))\n"
    )
    job = Job(smoke(run, data, *FINAL_FLAGS, "--plugins", plugin_path), tmp_path / "log")
    assert job.wait() == [-signal.SIGKILL] and list_steps_and_counts(run) == [(10, 16), (20, 16)]
    copy = shutil.copytree(run, tmp_path / "copy")
    command("train", "--resume", run)
    command("evaluate", copy)
    assert read_rows(run) == read_rows(copy) == read_rows(finished_run)


def test_unfinished_run_has_no_final_score(unscored_run):
    shutil.rmtree(Run(unscored_run).checkpoint_folder(20))
    command("evaluate", unscored_run)
    assert list_steps_and_counts(unscored_run) == [(10, 16)]


def test_final_score_never_decides_best(finished_run, unscored_run, tmp_path, capsys):
    scores = [row | {"fd_pixels": value} for row, value in zip(read_rows(finished_run), (2.0, 3.0, 1.0), strict=True)]
    (unscored_run / "evaluations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in scores))
    command("train", "--resume", unscored_run, "--train.keep", 1)
    assert steps(unscored_run) == [10, 20] and resolve_step(Run(unscored_run), "best", None)[0] == 10

    command("status", unscored_run)
    assert capsys.readouterr().out.endswith(
        "fd_pixels 2 (too few samples) at step 10  fd_pixels 1 (too few samples) on 44 samples\n"
    )
    command("report", unscored_run, "--out", tmp_path / "report.md")
    _, curve_table, final_table = (tmp_path / "report.md").read_text().split("Protocol ")[:3]
    assert "Best checkpoint" in curve_table and "| 2.0" in curve_table and "| 1.0" not in curve_table
    assert "Final score" in final_table and "44" in final_table and "| 1.0" in final_table


def test_tracker_separates_final_score(finished_run):
    (event_path,) = finished_run.glob("tensorboard/**/events*")
    events = EventAccumulator(str(event_path)).Reload()
    assert [event.step for event in events.Scalars("fd_pixels")] == [10, 20]
    (final_event,) = events.Scalars("final_fd_pixels")
    assert (final_event.step, final_event.value) == (20, pytest.approx(read_rows(finished_run)[-1]["fd_pixels"]))


def test_dry_run_counts_final_samples(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dry_run, "TIMED_SECONDS", 0)
    monkeypatch.setattr(Evaluator, "score_trial_batch", lambda self: 1.0)
    command(*smoke(tmp_path, data, *FINAL_FLAGS, "--dry_run"))
    assert "60.0 seconds for 2 × 16 scored samples and 28 more for the final score" in capsys.readouterr().out
