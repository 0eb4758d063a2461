import os
import shutil
import signal

import pytest
from jobs import Job, checkpoint, command, flip_a_bit, rows, smoke, steps, tensor_bytes, untimed, wait_for

from icfg.runtime.errors import UserError
from icfg.runtime.files import lock
from icfg.runtime.sections import stored_form
from icfg.storage.run import Run
from icfg.training.config_files import load_config
from icfg.training.progress import Reports
from icfg.training.pruning import prune
from icfg.training.saving import Saver

ENDLESS = ("--train.steps", 10**6, "--train.save_every", 0, "--evaluation.every", 0)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def assert_same_run(run, trained):
    assert tensor_bytes(run, 20) == tensor_bytes(trained, 20)
    for name in ("metrics.jsonl", "evaluations.jsonl"):
        assert untimed(run / name) == untimed(trained / name)


@pytest.mark.parametrize("lag", [0, 1], ids=["cpu", "reports a step late, as on cuda"])
def test_a_stop_between_rows_of_the_log_resumes_bit_for_bit(trained, data, tmp_path, monkeypatch, capsys, lag):
    send, sent = Reports.send, []

    def signalling(self, *arguments):
        self.lag = lag
        send(self, *arguments)
        sent.append(1)
        if len(sent) == 11:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Reports, "send", signalling)
    with pytest.raises(SystemExit, match="143"):
        command(*smoke(tmp_path, data))
    assert steps(tmp_path) == [10, 12 + lag] and "the same command resumes" in capsys.readouterr().out
    command(*smoke(tmp_path, data))
    assert_same_run(tmp_path, trained)


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGTERM, 2), (signal.SIGUSR1, 2), (signal.SIGINT, 1)])
def test_a_signal_to_any_one_rank_saves_and_ends_them_all(data, tmp_path, number, processes):
    job = Job(smoke(run := tmp_path / "run", data, *ENDLESS), tmp_path / "log", processes)
    wait_for((run / "metrics.jsonl").exists)
    os.kill(job.ranks[-1].pid, number)
    assert job.wait() == [128 + number] * processes
    assert f"stopped and saved at step {steps(run)[0]}" in job.output and "Traceback" not in job.output


def test_the_clock_saves_and_a_second_trainer_is_refused(data, tmp_path):
    Job(smoke(run := tmp_path / "run", data, *ENDLESS, "--train.save_minutes", 0.002), tmp_path / "log", 2)
    seen = set()
    wait_for(lambda: seen.update(steps(run)) or len(seen) >= 5)
    assert len(steps(run)) <= 3
    config = (run / "config.yaml").read_text()
    with pytest.raises(UserError, match="another trainer"):
        command(*smoke(run, data))
    assert (run / "config.yaml").read_text() == config


@pytest.mark.parametrize("victim", [0, 1])
def test_one_rank_dying_does_not_hang_the_other(data, tmp_path, victim):
    job = Job(smoke(tmp_path / "run", data, *ENDLESS), tmp_path / "log", 2)
    wait_for((tmp_path / "run" / "metrics.jsonl").exists)
    job.ranks[victim].kill()
    assert 0 not in job.wait()


def test_a_run_resumes_on_another_number_of_processes(trained, data, tmp_path):
    command(*smoke(tmp_path / "run", data, "--train.steps", 10))
    Job(smoke(tmp_path / "run", data), tmp_path / "log", 2).succeed()
    for ours, theirs in zip(
        untimed(tmp_path / "run" / "metrics.jsonl"), untimed(trained / "metrics.jsonl"), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_finished_run_says_so_and_can_be_extended_after_its_data_has_moved(trained, run, data, tmp_path, capsys):
    command(*smoke(run, data))
    assert "is finished at step 20" in capsys.readouterr().out
    assert_same_run(run, trained)
    moved = shutil.copytree(data, tmp_path / "moved")
    command(*smoke(run, moved, "--train.steps", 24, "--train.log_every", 2))
    assert [row["step"] for row in rows(run / "metrics.jsonl")] == [5, 10, 15, 20, 22, 24]
    assert [row["step"] for row in rows(run / "evaluations.jsonl")] == [10, 20, 24]


@pytest.mark.parametrize(
    ("flag", "value", "shown"),
    [
        ("--model.width", 64, "model.width: 32 → 64"),
        ("--policy.name", "cfg", "policy.name: icfg → cfg"),
        ("--seed", 1, "seed: 0 → 1"),
        ("--train.batch_size", 4, "train.batch_size: 8 → 4"),
        ("--encoders.latent_scale", 0.5, "encoders.latent_scale: 1.0 → 0.5"),
    ],
)
def test_another_recipe_is_refused_with_the_difference(trained, run, data, flag, value, shown):
    with pytest.raises(UserError, match=shown):
        command(*smoke(run, data, flag, value, "--train.steps", 30))
    assert (run / "config.yaml").read_text() == (trained / "config.yaml").read_text()


def test_another_data_set_is_refused(run, tmp_path):
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", tmp_path / "data", "--limit", 63)
    with pytest.raises(UserError, match=r"data\.train: \w+ → \w+"):
        command(*smoke(run, tmp_path / "data"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        *((name, cut_short) for name in ("model.safetensors", "optimizer.safetensors", "config.json")),
        *((name, os.remove) for name in ("model.safetensors", "config.json")),
    ],
)
def test_the_newest_whole_checkpoint_resumes_and_is_named(trained, run, data, capsys, name, harm):
    harm(checkpoint(run, 20) / name)
    for stray in ("notes", "step-000000099", ".step-000000030.partial"):
        (run / "checkpoints" / stray).mkdir()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "lo')
    command(*smoke(run, data))
    assert f"using {checkpoint(run, 10)} instead" in capsys.readouterr().err
    assert_same_run(run, trained)
    assert (run / "checkpoints" / "notes").exists() and len(list(run.glob("checkpoints/damaged-*"))) == 2


def test_a_changed_number_in_a_checkpoints_config_is_damage(trained, run, data):
    path = checkpoint(run, 20) / "config.json"
    path.write_text(path.read_text().replace('"step": 20', '"step": 2'))
    shutil.copytree(checkpoint(run, 10), checkpoint(run, 30))
    command(*smoke(run, data))
    assert_same_run(run, trained)


def test_a_run_with_no_whole_checkpoint_is_not_started_afresh(run, data):
    for step in (10, 20):
        flip_a_bit(checkpoint(run, step) / "ema.safetensors")
    with pytest.raises(UserError, match="no whole checkpoint"):
        command(*smoke(run, data))
    assert steps(run) == [10, 20] and len(rows(run / "metrics.jsonl")) == 4


def test_someone_elses_folder_is_not_taken_for_a_run(data, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="is not a run"):
        command(*smoke(tmp_path, data))
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("processes", [1, 2])
def test_a_disk_that_refuses_a_checkpoint_leaves_the_last_one(trained, data, tmp_path, processes):
    command(*smoke(run := tmp_path / "run", data, "--train.steps", 10))
    job = Job(smoke(run, data, "--train.steps", 10**6, "--evaluation.every", 0), tmp_path / "log", processes, 200_000)
    assert job.wait() == [1] * processes
    assert "step 20 could not be saved" in job.output and f"last good checkpoint is {checkpoint(run, 10)}" in job.output
    assert "Traceback" not in job.output and os.listdir(run / "checkpoints") == ["step-000000010"]  # noqa: PTH208
    command(*smoke(run, data))
    assert_same_run(run, trained)


def test_pruning_spares_the_newest_the_best_the_unscored_and_those_in_use(trained, data, tmp_path):
    command(*smoke(tmp_path, data, "--train.steps", 7, "--train.save_every", 1, "--evaluation.every", 0))
    run, protocol = Run(tmp_path), rows(trained / "evaluations.jsonl")[0]["protocol"]
    scores = {1: 5.0, 2: 1.0, 4: 5.0, 5: 5.0, 6: 5.0, 7: 9.0}
    run.evaluations.append(*({"step": step, "fd_pixels": fd, "protocol": protocol} for step, fd in scores.items()))
    quick_look = {**protocol, "samples": 2}
    run.evaluations.append(*({"step": step, "fd_pixels": step, "protocol": quick_look} for step in (2, 3)))
    config = load_config(run.config, {"train": {"keep": 1}})
    with lock(checkpoint(tmp_path, 4) / "config.json", shared=True):
        prune(run, stored_form(config))
    assert steps(tmp_path) == [2, 3, 4, 7]
    prune(run, stored_form(config))
    assert steps(tmp_path) == [2, 3, 7]


def test_permanent_checkpoints_that_nobody_will_score_are_pruned(data, tmp_path):
    flags = ("--train.save_every", 5, "--train.keep", 1)
    command(*smoke(tmp_path / "alone", data, *flags))
    assert steps(tmp_path / "alone") == [10, 20]  # the best and the newest
    with Run(tmp_path / "watched").watching():
        command(*smoke(tmp_path / "watched", data, *flags))
    assert steps(tmp_path / "watched") == [5, 10, 15, 20]


def test_damaged_lines_in_the_logs_hold_nothing_up(trained, run, data):
    metrics, evaluations = run / "metrics.jsonl", run / "evaluations.jsonl"
    metrics.write_bytes(b"\0" * 9 + metrics.read_bytes())
    evaluations.write_bytes(evaluations.read_bytes().replace(b'"step": 10', b'"ste\0\0'))
    command(*smoke(run, data))
    assert untimed(metrics) == untimed(trained / "metrics.jsonl")
    assert rows(evaluations) == rows(trained / "evaluations.jsonl")[::-1]


def test_checkpoints_by_the_clock_do_not_pile_up(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Saver, "is_due", lambda self: True)
    command(*smoke(tmp_path, data))
    assert steps(tmp_path) == [10, 19, 20]
    assert [row["step"] for row in rows(tmp_path / "evaluations.jsonl")] == [10, 20]
