"""A command that a signal stops never passes for one that has finished."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import Job, rows, smoke, steps, wait_for

from icfg.evaluation.evaluator import Evaluator
from icfg.training.config_files import load_config
from icfg.training.launch import train

SCRIPT = Path(__file__).parent.parent / "configs/launch/train.sbatch"


@pytest.mark.parametrize(
    ("name", "number"),
    [("study", signal.SIGTERM), ("sample", signal.SIGUSR1), ("evaluate", signal.SIGHUP), ("prepare", signal.SIGTERM)],
)
def test_every_command_exits_with_128_plus_the_signal(trained, data, tmp_path, name, number):
    out, log, plan = tmp_path / "out", tmp_path / "log", tmp_path / "plan.yaml"
    plan.write_text("{config: smoke, seeds: [0], variants: {icfg: null}}")
    arguments, begun = {
        "study": ((plan, "--out", out, "--data.path", data, "--train.steps", 10**6), "**/metrics.jsonl"),
        "sample": (("--checkpoint", trained, "--prompt", "a", "--repeat", 10**5, "--out", out), "out/*.png"),
        "evaluate": ((out, "--watch"), "log"),
        "prepare": (("--config", "smoke", "--source", "scenes", "--data.scenes", 20_000, "--out", out), "out/*.tar"),
    }[name]
    job = Job((name, *arguments), log)
    wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob(begun)))
    os.kill(job.ranks[0].pid, number)
    assert job.wait() == [128 + number] and "Traceback" not in job.output


def test_a_stop_during_the_last_score_is_a_stop(data, tmp_path, monkeypatch):
    def score(*arguments, original=Evaluator.compute_scores):
        signal.raise_signal(signal.SIGUSR1)
        return original(*arguments)

    config = load_config("smoke", {"run_dir": tmp_path / "run", "data": {"path": data}, "train": {"steps": 2}})
    monkeypatch.setenv("ICFG_STOP_FILE", str(tmp_path / "status"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="138"):
        patch.setattr(Evaluator, "compute_scores", score)
        train(config)
    assert steps(tmp_path / "run") == [2] and (tmp_path / "status").read_text() == "138\n"
    train(config)
    assert [row["step"] for row in rows(tmp_path / "run" / "evaluations.jsonl")] == [2]


def test_watching_waits_for_a_run_that_does_not_exist_yet(trained, data, tmp_path):
    watcher = Job(("evaluate", run := tmp_path / "run", "--watch", "--poll_seconds", 0.05), tmp_path / "log")
    wait_for(lambda: "waiting for the first checkpoint" in watcher.output)
    assert not run.exists()
    Job(smoke(run, data, "--evaluation.every", 0), tmp_path / "training log").succeed()
    watcher.succeed()
    assert rows(run / "evaluations.jsonl") == rows(trained / "evaluations.jsonl")


def sbatch(folder, srun, scancel="touch cancelled", **variables):
    """Run the SLURM script with stand-ins for SLURM's programs. Returns its status, and whether it requeued the job."""
    programs = {"scontrol": 'echo "$@" >> scontrol.txt; echo 127.0.0.1', "srun": srun, "scancel": scancel}
    (folder / ".venv" / "bin").mkdir(parents=True)
    (folder / ".venv" / "bin" / "activate").write_text(f"PATH={folder}:$PATH")
    for name, line in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    job = {"CPUS_PER_TASK": "32", "GPUS_ON_NODE": "8", "NNODES": "2", "JOB_ID": "7", "JOB_NODELIST": "node[1-2]"}
    environment = os.environ | {f"SLURM_{name}": value for name, value in (job | variables).items()}
    status = subprocess.run(["bash", SCRIPT], cwd=folder, env=environment, timeout=120).returncode
    return status, "requeue 7" in (folder / "scontrol.txt").read_text()


@pytest.mark.parametrize(
    ("srun", "status", "requeued"),
    [
        ("exit 0", 0, False),
        ("exit 1", 1, False),
        ("exit 137", 137, False),
        ("exit 143", 143, True),
        ('echo 138 > "$ICFG_STOP_FILE"; exit 1', 138, True),
        ("sleep 0.5; kill -USR1 $PPID; until [ -e cancelled ]; do sleep 0.05; done; exit 143", 138, True),
    ],
    ids=["finished", "failed", "killed", "the launcher stopped", "training stopped", "out of time"],
)
def test_the_slurm_script_requeues_a_stop_and_nothing_else(tmp_path, srun, status, requeued):
    assert sbatch(tmp_path, srun) == (status, requeued) and not list(tmp_path.glob(".icfg-stop-*"))


def test_the_slurm_script_gives_the_processes_their_cores(tmp_path):
    sbatch(tmp_path, 'echo "$@" > srun.txt')
    srun, _, launcher = (tmp_path / "srun.txt").read_text().partition(" bash ")
    assert "--cpus-per-task=32" in srun and "--num_cpu_threads_per_process 4 " in launcher


WORKER = """
import os, pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path(f"ready-{os.environ['RANK']}").touch()
signal.sigwait([signal.SIGTERM])
time.sleep(1)  # The save takes longer than the launcher's shutdown timeout, which is 0 here.
pathlib.Path(f"saved-{os.environ['RANK']}").touch()
while len(list(pathlib.Path().glob("saved-*"))) < 2:
    time.sleep(0.01)
raise SystemExit(143)
"""


@pytest.mark.parametrize("stop", ["kill -USR1 $PPID", "kill -TERM $task"], ids=["time_limit", "sigterm"])
def test_slurm_script_lets_save_outlast_launcher_timeout(tmp_path, monkeypatch, stop):
    """The launcher is real. srun runs one task, and scancel signals only that task, as with proctrack/cgroup."""
    (tmp_path / "train.py").write_text(WORKER)
    (tmp_path / "configs").symlink_to(SCRIPT.parents[1])
    environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0", "ACCELERATE_USE_CPU": "1", "SLURM_NODEID": "0"}
    for name, value in (environment | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    srun = f"""
        while [ "$1" != bash ]; do shift; done
        "$@" & task=$!
        echo $task > task.pid
        until [ -e ready-0 ] && [ -e ready-1 ]; do kill -0 $task || exit 1; sleep 0.05; done
        {stop}
        wait $task
    """
    scancel = 'kill -s "${1#--signal=}" "$(cat task.pid)"'
    _, requeued = sbatch(tmp_path, srun, scancel, NNODES="1", GPUS_ON_NODE="2")
    assert requeued and sorted(path.name for path in tmp_path.glob("saved-*")) == ["saved-0", "saved-1"]
