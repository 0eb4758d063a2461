"""The decay of the learning rate, and branches. A branch must equal the run that had its settings from the start."""

import shutil

import pytest
from jobs import Job, checkpoint, command, rows, smoke, steps, tensor_bytes
from safetensors.torch import load_file

from icfg.runtime.errors import UserError
from icfg.training.job import Job as TrainingJob

QUIET = ("--evaluation.every", 0, "--train.preview_every", 0, "--train.validate_every", 0)
DECAYED = ("--train.steps", 16, "--optimizer.decay_steps", 6)


def branch(parent, run, *flags):
    return ("train", "--branch_from", parent, "--run_dir", run, *flags)


def test_the_rate_falls_to_zero_and_the_step_before_the_decay_is_kept(data, tmp_path):
    command(*smoke(tmp_path, data, *QUIET, "--optimizer.decay_steps", 8, "--train.log_every", 2))
    shares = [row["lr"] / 2e-3 for row in rows(tmp_path / "metrics.jsonl")]
    assert shares == pytest.approx([0.4, 0.8, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0])
    assert steps(tmp_path) == [10, 12, 20]


@pytest.mark.parametrize("extra", [(), ("--optimizer.name", "muon", "--model.dropout", 0.2, "--ema.widths", "[0.1]")])
def test_a_branch_equals_the_run_that_was_planned_so(extra, data, tmp_path):
    parent, child, direct = (tmp_path / name for name in ("parent", "child", "direct"))
    command(*smoke(parent, data, *QUIET, *extra))
    command(*smoke(direct, data, *QUIET, *extra, *DECAYED))
    before = tensor_bytes(parent, 20)
    command(*branch(checkpoint(parent, 10), child, *DECAYED))
    for file in checkpoint(direct, 16).glob("*.safetensors"):
        assert file.read_bytes() == (checkpoint(child, 16) / file.name).read_bytes(), file.name
    assert tensor_bytes(parent, 20) == before and steps(parent) == [10, 20]
    assert [row["loss"] for row in rows(child / "metrics.jsonl")] == [
        row["loss"] for row in rows(direct / "metrics.jsonl")[2:]
    ]


def test_a_branch_resumes_without_its_parent(trained, data, tmp_path):
    parent, child, direct = shutil.copytree(trained, tmp_path / "parent"), tmp_path / "child", tmp_path / "direct"
    command(*branch(parent, child, *QUIET, "--train.steps", 23))
    shutil.rmtree(parent)
    command(*branch(parent, child, *QUIET, "--train.steps", 26))
    command("train", "--resume", child, "--train.steps", 30)
    command(*smoke(direct, data, *QUIET, "--train.steps", 30))
    assert tensor_bytes(child, 30) == tensor_bytes(direct, 30)


def test_branches_with_other_batch_sizes_read_each_example_once(trained, tmp_path, monkeypatch):
    read, load = set(), TrainingJob._load
    monkeypatch.setattr(TrainingJob, "_load", lambda job, numbers: read.add(numbers) or load(job, numbers))
    command(*branch(trained, tmp_path / "a", *QUIET, "--train.steps", 22, "--train.batch_size", 5))
    command(*branch(tmp_path / "a", tmp_path / "b", "--train.steps", 24, "--train.batch_size", 3))
    assert {numbers for numbers in read if len(numbers) > 2} == {
        *(range(160, 165), range(165, 170), range(170, 173), range(173, 176))
    }


def test_two_processes_branch(trained, tmp_path):
    flags = [*QUIET, "--train.steps", 23]
    Job(branch(trained, tmp_path / "two", *flags), tmp_path / "log", count=2).succeed()
    command(*branch(trained, tmp_path / "one", *flags))
    one, two = (load_file(checkpoint(tmp_path / name, 23) / "model.safetensors") for name in ("one", "two"))
    assert max((one[name] - two[name]).abs().max() for name in one) < 1e-4


def test_a_branch_says_what_it_changes(trained, tmp_path, capsys):
    command(*branch(trained, tmp_path, *QUIET, "--train.steps", 21, "--policy.name", "cfg", "--model.dropout", 0.1))
    output = capsys.readouterr().out
    assert "policy.name: icfg → cfg" in output and "model.dropout: 0.0 → 0.1" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model.width", 48), "must keep the network.*model.width: 32 → 48"),
        (("--model.prediction", "flow"), "must keep the network"),
        (("--optimizer.name", "muon"), "holds the state of adamw"),
        (("--ema.widths", "[0.1]"), "must begin at step 1"),
        (("--train.steps", 20), "raise train.steps"),
        (("--optimizer.decay_steps", 11), "has 10 steps after"),
        (("--init_from", "."), "not both"),
    ],
)
def test_a_branch_that_cannot_go_on_is_refused(flags, message, trained, tmp_path):
    with pytest.raises(UserError, match=message):
        command(*branch(trained, tmp_path, "--train.steps", 30, *flags))
    assert not steps(tmp_path)


def test_a_branch_needs_its_own_folder_and_an_optimizers_state(trained, tmp_path):
    with pytest.raises(UserError, match="name its folder with --run_dir"):
        command("train", "--branch_from", trained)
    with pytest.raises(UserError, match="another --run_dir"):
        command(*branch(checkpoint(trained, 10), trained))
    command("convert", "export", trained, "--out", tmp_path / "export")
    with pytest.raises(UserError, match="no optimizer state"):
        command(*branch(tmp_path / "export", tmp_path / "run", "--config", trained / "config.yaml"))


def test_the_length_may_change_only_before_the_decay(data, tmp_path, capsys):
    run, direct = tmp_path / "run", tmp_path / "direct"
    command(*smoke(run, data, *QUIET, "--train.steps", 10))
    with pytest.raises(UserError, match="decay_steps can be at most 6"):
        command("train", "--resume", run, "--train.steps", 16, "--optimizer.decay_steps", 7)
    command("train", "--resume", run, *DECAYED)
    command(*smoke(direct, data, *QUIET, *DECAYED))
    assert tensor_bytes(run, 16) == tensor_bytes(direct, 16)

    with pytest.raises(UserError, match=f"--branch_from {checkpoint(run, 10)}"):
        command("train", "--resume", run, "--train.steps", 30)
    command(*branch(run, tmp_path / "late", "--train.steps", 24))
    assert "branch from the checkpoint of step 10" in capsys.readouterr().err


def test_a_run_resumes_exactly_within_its_decay(data, tmp_path):
    command(*smoke(tmp_path, data, *QUIET, "--optimizer.decay_steps", 15))
    unbroken = tensor_bytes(tmp_path, 20)
    shutil.rmtree(checkpoint(tmp_path, 20))
    command("train", "--resume", tmp_path)
    assert tensor_bytes(tmp_path, 20) == unbroken


def test_pruning_keeps_the_checkpoint_before_the_decay(data, tmp_path):
    flags = ["--optimizer.decay_steps", 12, "--train.keep", 1, "--evaluation.metrics", "[]"]
    command(*smoke(tmp_path, data, *QUIET, *flags))
    assert steps(tmp_path) == [8, 20]


def test_a_branch_may_take_its_deleted_parents_place(trained, tmp_path):
    parent = shutil.copytree(trained, tmp_path / "parent")
    command(*branch(parent, tmp_path / "child", *QUIET, "--train.steps", 21))
    shutil.rmtree(parent)
    command("train", "--resume", (tmp_path / "child").rename(parent), "--train.steps", 22)
    assert steps(parent)[-1] == 22


def test_a_dry_run_of_a_branch_checks_it_and_counts_its_own_steps(trained, tmp_path, capsys):
    with pytest.raises(UserError, match="must keep the network"):
        command(*branch(trained, tmp_path / "run", "--train.steps", 35, "--model.width", 48, "--dry_run"))
    command(*branch(trained, tmp_path / "run", "--train.steps", 35, "--dry_run"))
    assert "for 15 steps" in capsys.readouterr().out
