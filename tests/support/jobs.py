"""Running the commands: in this process, or as ranks forked from a server that has imported them already."""

import importlib
import json
import multiprocessing
import os
import resource
import socket
import sys
import time
from pathlib import Path

from icfg.__main__ import COMMANDS
from icfg.tools import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["icfg.training.launch", "icfg.evaluation.watcher", "webdataset", "matplotlib.figure"])


def command(name, *arguments):
    importlib.import_module(COMMANDS[name]).main([str(argument) for argument in arguments])


def smoke(run, data, *flags):
    return ("train", "--config", "smoke", "--run_dir", run, "--data.path", data, *flags)


def plugins(*examples):
    """The flags that load these files of examples/."""
    return [f"--plugins={Path(__file__).parents[2]}/examples/{name}.py" for name in examples]


def rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def untimed(path):
    timed = ("seconds", "device_hours", "images_per_second")
    return [{key: value for key, value in row.items() if key not in timed} for row in rows(path)]


def steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def checkpoint(run, step):
    return run / "checkpoints" / f"step-{step:09d}"


def tensor_bytes(run, step):
    return [(checkpoint(run, step) / f"{name}.safetensors").read_bytes() for name in ("model", "ema", "optimizer")]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    path.write_bytes(data)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


def _rank(arguments, environment, log, largest_file, failing_evaluation, stale_listing):
    import torch

    os.environ.update(environment)
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    if failing_evaluation:
        from icfg.evaluation.evaluator import Evaluator

        Evaluator._extract_share = lambda *_: 1 / 0  # which the trial batch does not go through
    if stale_listing:  # as if it had looked just before the newest checkpoint was saved
        from icfg.storage.run import Run

        Run.steps = lambda self, listed=Run.steps: listed(self)[:-1]
    cli.run(lambda: command(*arguments))


class Job:
    """A command in `count` processes of one thread each, with no launcher to clean up after them."""

    running = []  # noqa: RUF012

    def __init__(self, arguments, log, count=1, largest_file=None, failing_evaluation_in=None, stale_listing_in=None):
        self.log, self.ranks, port = log, [], free_port()
        for rank in range(count):
            group = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
            environment = {"ACCELERATE_USE_CPU": 1, "OMP_NUM_THREADS": 1, **(group if count > 1 else {})}
            environment = {key: str(value) for key, value in environment.items()}
            faults = (largest_file, rank == failing_evaluation_in, rank == stale_listing_in)
            self.ranks.append(_CONTEXT.Process(target=_rank, args=(arguments, environment, log, *faults)))
            self.ranks[-1].start()
        Job.running.append(self)

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def alive(self):
        return any(rank.is_alive() for rank in self.ranks)

    def wait(self):
        wait_for(lambda: not self.alive())
        return [rank.exitcode for rank in self.ranks]

    def succeed(self):
        assert set(self.wait()) == {0}, (self.wait(), self.output)
        return self.output

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        self.wait()
