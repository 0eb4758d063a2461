"""The real launchers, and the package as a wheel outside the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from jobs import command, free_port, rows, smoke, steps, wait_for

from icfg.runtime.errors import UserError
from icfg.storage.run import Run

ROOT = Path(__file__).parent.parent
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]


def assert_same_losses(run, trained):
    ours, theirs = ([row["loss"] for row in rows(folder / "metrics.jsonl")] for folder in (run, trained))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_two_launchers_on_loopback_train_as_two_nodes(trained, data, tmp_path):
    """Run from the checkout, where our datasets/ lies beside the script and could shadow Hugging Face's."""
    config = ["--config_file", ROOT / "configs/launch/multi_node.yaml", "--num_processes", "2"]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    nodes = [
        subprocess.Popen(
            [*ACCELERATE, *config, *address, "--machine_rank", rank, "train.py", *smoke(tmp_path, data)[1:]],
            cwd=ROOT,
            env={**os.environ, "ACCELERATE_USE_CPU": "1"},
        )
        for rank in "01"
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_losses(tmp_path, trained)
    assert len(rows(tmp_path / "evaluations.jsonl")) == 2


def test_a_launcher_that_asks_for_gpus_and_finds_none_stops(data, tmp_path):
    config = ["--config_file", ROOT / "configs/launch/multi_gpu.yaml", "--num_processes", "1"]
    job = [ROOT / "train.py", *smoke(tmp_path / "run", data)[1:]]
    launch = [*ACCELERATE, *config, "--main_process_port", str(free_port()), *job]
    result = subprocess.run(launch, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert result.returncode and "there is no GPU here" in result.stderr and not (tmp_path / "run").exists()


def test_waiting_for_another_process_is_not_subject_to_the_steps_time_out(tmp_path):
    """The default group stands for NCCL here. Its time-out is cut to a fraction of the wait."""
    (tmp_path / "job.py").write_text(
        "import datetime, os, time, torch, icfg.runtime.processes as processes\n"
        "processes.all_ranks_gather(lambda: None)\n"
        "torch.distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=0.5))\n"
        "assert processes.all_ranks_wait_for_main(lambda: time.sleep(2) or 'done') == 'done'\n"
        "try:\n"
        "    time.sleep(2 * processes.join().process_index)\n"
        "    torch.distributed.all_reduce(torch.ones(1))\n"
        "except RuntimeError as error:\n"
        "    print('the default group gave up:', error, flush=True)\n"
        "os._exit(0)  # a group that has timed out cannot be left in order\n"
    )
    job = [*TORCHRUN, "--master_port", str(free_port()), tmp_path / "job.py"]
    output = subprocess.check_output(job, env={**os.environ, "ACCELERATE_USE_CPU": "1"}, text=True, timeout=300)
    assert "the default group gave up" in output


def test_launcher_flags_that_do_nothing_here_get_a_line_each():
    flags = ["--mixed_precision", "bf16", "--gradient_accumulation_steps=4", "--dynamo_backend", "no"]
    result = subprocess.run([*ACCELERATE, *flags, ROOT / "train.py", "--help"], capture_output=True, text=True)
    lines = [line for line in result.stderr.splitlines() if "has no effect here" in line]
    assert len(lines) == 2 and "--train.precision" in lines[0] and "--train.accumulate" in lines[1]


def test_a_launcher_that_would_shard_the_weights_is_refused(data, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(UserError, match="--use_fsdp is not supported"):
        command(*smoke(tmp_path, data))


def test_no_thread_of_the_process_group_outlives_training(data, tmp_path):
    (tmp_path / "job.py").write_text(
        "import pathlib, sys, icfg.train\n"
        "icfg.train.main(sys.argv[1:])\n"
        "assert not any('gloo' in name.read_text() for name in pathlib.Path('/proc/self/task').glob('*/comm'))"
    )
    job = ["--master_port", str(free_port()), tmp_path / "job.py", *smoke(tmp_path / "run", data)[1:]]
    subprocess.run([*TORCHRUN, *job], env={**os.environ, "ACCELERATE_USE_CPU": "1"}, check=True, timeout=300)


def test_a_signal_that_only_kills_the_launcher_still_saves_the_run(data, tmp_path):
    flags = ["--train.steps", "50000", "--train.save_every", "0", "--evaluation.every", "0"]
    launcher = subprocess.Popen([*ACCELERATE, ROOT / "train.py", *smoke(tmp_path, data)[1:], *flags])
    try:
        wait_for((tmp_path / "metrics.jsonl").exists)
    finally:
        launcher.send_signal(signal.SIGUSR1)
    launcher.wait(60)
    wait_for(lambda: not Run(tmp_path).is_live())
    assert len(steps(tmp_path)) == 1 and steps(tmp_path)[0] < 50000


def test_the_wheel_holds_every_source_file_and_runs_the_job(trained, tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "dist", "data", "runs", "samples", "wandb"
    )
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    wanted = {
        f"icfg/{path.relative_to(source)}"
        for kind in ("py", "pyi", "yaml", "sbatch", "jinja")
        for path in source.rglob(f"*.{kind}")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("icfg/")} == {
            name for name in wanted if "/tests/" not in name and "/examples/" not in name
        }
        wheel.extractall(tmp_path / "site")

    check = "import icfg.tools.cli, icfg.__main__; assert '/site/' in icfg.tools.cli.__file__; icfg.__main__.main()"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [sys.executable, "-c", check, "train", "--config", "configs/smoke.yaml"],
        cwd=tmp_path,
        env=environment,
        check=True,
    )
    assert_same_losses(tmp_path / "runs" / "smoke", trained)
