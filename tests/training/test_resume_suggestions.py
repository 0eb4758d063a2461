"""A refused resume names --branch_from if, and only if, a branch accepts the same settings."""

import re
import shutil

import pytest
from jobs import checkpoint, command, steps

from icfg.runtime.errors import UserError


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def get_resume_error(*arguments):
    with pytest.raises(UserError) as error:
        command("train", "--resume", *arguments)
    return str(error.value)


@pytest.mark.parametrize(
    ("flags", "expected_steps"),
    [
        (["--optimizer.lr", 1e-4, "--train.steps", 22], [20, 22]),
        (["--policy.name", "cfg"], [20, 21]),
        (["--optimizer.lr", 1e-4, "--train.steps", 12], [10, 12]),
        (["--train.steps", 12], [10, 12]),
    ],
)
def test_suggested_branch_trains(run, tmp_path, flags, expected_steps):
    message = get_resume_error(run, *flags)
    if match := re.search(r"--train.steps of at least (\d+)", message):
        flags = [*flags, "--train.steps", match[1]]
    command(
        "train", "--branch_from", re.search(r"--branch_from (\S+)", message)[1], "--run_dir", tmp_path / "b", *flags
    )
    assert steps(tmp_path / "b") == expected_steps


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.width", 64],
        ["--optimizer.name", "muon"],
        ["--encoders.latent_scale", 2],
        ["--ema.widths", "[0.1]"],
        ["--train.steps", 5],
    ],
)
def test_unbranchable_change_has_no_suggestion(run, flags):
    assert "--branch_from" not in get_resume_error(run, "--train.steps", 30, *flags)


def test_suggestion_requires_optimizer_state(run, tmp_path):
    cases = [(run, "--run_dir", tmp_path / "other"), (checkpoint(run, 10),), (run, "--seed", 1, "--train.steps", 30)]
    for arguments in cases:
        assert f"--branch_from {arguments[0]}" in get_resume_error(*arguments)
    for path in run.glob("checkpoints/*/optimizer.safetensors"):
        path.unlink()
    for arguments in [*cases, (tmp_path,)]:
        assert "--branch_from" not in get_resume_error(*arguments)
