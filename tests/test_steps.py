"""Choosing a run's checkpoint with --step, and seeing where runs stand."""

import json
import re
import shutil

import pytest
from jobs import checkpoint, command, rows

from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.storage.run import Run
from icfg.storage.steps import resolve_step


def write_rows(path, written):
    path.write_text("".join(json.dumps(row) + "\n" for row in written))


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the trained run, in which step 10 has the better score."""
    folder = shutil.copytree(trained, tmp_path / "run")
    early, late = rows(folder / "evaluations.jsonl")
    write_rows(folder / "evaluations.jsonl", [early | {"fd_pixels": 1.25}, late | {"fd_pixels": 2.5}])
    return folder


@pytest.mark.parametrize(("step", "expected"), [("best", 10), ("10", 10), ("last", 20)])
def test_every_command_takes_the_step(run, tmp_path, step, expected):
    flags, plan = ["--checkpoint", run, "--step", step], tmp_path / "plan.yaml"
    plan.write_text("grids:\n- {guidance.w: [1]}\n")
    command("sample", *flags, "--prompt", "a", "--out", tmp_path / "samples")
    command("sweep", plan, *flags, "--out", tmp_path / "sweep")
    command("figures", "norms", *flags, "--prompt", "a", "--out", tmp_path / "norms.png")
    command("figures", "inner", *flags, "--prompt", "a", "--out", tmp_path / "inner.png")
    command("grid", *flags, "--prompt", "a", "--out", tmp_path / "grid.png")
    command("convert", "export", run, "--step", step, "--out", tmp_path / "export")
    command("evaluate", run, "--step", step, "--evaluation.samples", 4)

    def read(name):
        return json.loads((tmp_path / name).read_text())

    records = [read("samples/samples.jsonl"), read("sweep/sweep.jsonl"), read("norms.json"), read("export/config.json")]
    records += [read("inner.json")["cells"][0], read("grid.json")["columns"][0], *rows(run / "evaluations.jsonl")[2:]]
    assert [record["step"] for record in records] == [expected] * 7
    image = Pipeline.from_pretrained(run, step=step)("a")[0]
    assert image.tobytes() == Pipeline.from_pretrained(checkpoint(run, expected))("a")[0].tobytes()


def test_the_best_step_follows_the_first_metrics_direction(run):
    scores = rows(run / "evaluations.jsonl")
    for row in scores:
        row["metric_info"]["fd_pixels"]["lower_is_better"] = False
    write_rows(run / "evaluations.jsonl", scores)
    assert resolve_step(Run(run), "best", None)[0] == 20


def test_an_empty_step_does_not_stand_for_all_steps(run):
    with pytest.raises(UserError, match="whole number"):
        command("evaluate", run, "--step", "")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("15", "no checkpoint of step 15; it has 10, 20"),
        ("1,000", "step 1000;"),
        ("1,0", "whole number"),
        ("", "whole"),
    ],
)
def test_a_step_that_the_run_lacks_is_refused(run, tmp_path, step, message):
    with pytest.raises(UserError, match=message):
        command("sample", "--checkpoint", run, "--step", step, "--prompt", "a", "--out", tmp_path / "out")


def test_no_other_checkpoint_stands_in_for_the_best(run):
    with pytest.raises(UserError, match="is not a run"):
        Pipeline.from_pretrained(checkpoint(run, 20), step="best")
    shutil.rmtree(checkpoint(run, 10))
    with pytest.raises(UserError, match="no checkpoint of step 10"):
        Pipeline.from_pretrained(run, step="best")
    (run / "evaluations.jsonl").unlink()
    with pytest.raises(UserError, match="no score yet"):
        Pipeline.from_pretrained(run, step="best")


def status(capsys, *runs):
    capsys.readouterr()
    command("status", *runs)
    header, *lines = (re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())
    return [dict(zip(header, line, strict=True)) for line in lines]


def test_the_status_of_a_finished_run_changes_none_of_its_files(run, capsys):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    (shown,) = status(capsys, run)
    assert (shown["state"], shown["step"], shown["time left"]) == ("finished", "20 of 20", "-")
    assert shown["loss"] == f"{rows(run / 'metrics.jsonl')[-1]['loss']:.4f}"
    assert shown["best score"] == "fd_pixels 1.25 (too few samples) at step 10"
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}


def test_time_left_counts_from_the_log_while_live_and_from_the_checkpoint_once_stopped(run, capsys):
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("steps: 20\n", "steps: 100020\n"))
    log = [{"step": step, "loss": 1 / step, "images_per_second": 8.0} for step in range(1, 10_021)]
    log[-1]["images_per_second"] = 0.01  # One stall must not change the estimate.
    write_rows(run / "metrics.jsonl", log)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 10021, "lo')
    (stopped,) = status(capsys, run)
    with Run(run).writing():
        (live,) = status(capsys, run)
    assert [live[key] for key in ("state", "step", "images/s", "loss")] == [
        "live",
        "10,020 of 100,020",
        "8.0",
        "0.0001",
    ]
    assert (live["time left"], stopped["time left"], stopped["state"]) == ("1d 1h", "1d 3h", "stopped")


def test_status_and_the_best_step_do_without_a_damaged_config(run, capsys):
    (run / "config.yaml").write_text("run_d")
    assert status(capsys, run)[0]["step"] == "20" and resolve_step(Run(run), "best", None)[0] == 10


def test_a_stray_folder_is_an_error_that_hides_no_run(run, tmp_path, capsys):
    command("convert", "import", run, "--out", tmp_path / "imported", "--config", "smoke")
    with Run(tmp_path / "new").writing():
        pass
    assert [shown["state"] for shown in status(capsys, tmp_path / "imported", tmp_path / "new")] == [
        "imported",
        "not begun",
    ]
    with pytest.raises(UserError, match="notes is not a run"):
        command("status", tmp_path / "notes", run)
    assert "finished" in capsys.readouterr().out


def test_status_expands_study_and_skips_other_paths(run, tmp_path, capsys):
    runs_directory = tmp_path / "runs"
    expected = [shutil.copytree(run, runs_directory / name) for name in ("a", "study/cfg/seed0", "study/icfg/seed0")]
    for name in ("study/study.md", "study/icfg/seed1/.locks/study", "sweep/sweep.jsonl", "report.html", "slurm.log"):
        (runs_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (runs_directory / name).touch()
    for arguments in (sorted(runs_directory.iterdir()), [runs_directory, expected[0]]):
        assert [shown["run"] for shown in status(capsys, *arguments)] == list(map(str, expected))
    with pytest.raises(UserError, match=r"no run in .*sweep"):
        command("status", runs_directory / "sweep")
    (expected[1] / "run.json").unlink()
    with pytest.raises(UserError, match="cfg/seed0 is not a run"):
        command("status", runs_directory / "study")
    assert "icfg/seed0" in capsys.readouterr().out
