"""SIGKILL at random moments. ICFG_KILLS sets how many for each process count."""

import os
import random
import time

import pytest
from jobs import Job, smoke, tensor_bytes, untimed, wait_for

KILLS = int(os.environ.get("ICFG_KILLS", 4))
FLAGS = ("--train.steps", 40, "--train.save_every", 4, "--train.save_minutes", 0.001, "--train.keep", 2)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_killed_run_ends_as_an_unbroken_one(data, tmp_path, processes):
    def start(run):
        job = Job(smoke(run, data, *FLAGS), tmp_path / f"{run.name}.log", processes)
        wait_for(lambda: (run / "run.json").exists() or not job.alive())
        return job

    def aim_at_a_save(run, job):
        wait_for(lambda: any(run.glob("checkpoints/.step-*.partial")) or not job.alive())

    whole = tmp_path / "whole"
    job, began = start(whole), time.monotonic()
    wait_for(lambda: "is finished" in job.output or not job.alive())
    duration = time.monotonic() - began
    job.succeed()

    rng, kills, in_saves, attempt = random.Random(processes), 0, 0, 0
    while kills < KILLS:
        attempt += 1
        job = start(run := tmp_path / f"run{attempt}")
        time.sleep(rng.uniform(0, duration))
        if kills % 2:
            aim_at_a_save(run, job)
        job.kill()
        if "is finished" in job.output:
            continue  # too late to count
        kills, in_saves = kills + 1, in_saves + any(run.glob("checkpoints/.step-*.partial"))
        assert "warning" not in start(run).succeed()
        assert tensor_bytes(run, 40) == tensor_bytes(whole, 40)
        for name in ("metrics.jsonl", "evaluations.jsonl"):
            assert untimed(run / name) == untimed(whole / name)
    print(f"{processes} process(es): {kills} kills, {in_saves} of them during a save")
