"""Runs each measurement in its own process, so that it inherits no memory from another."""

import contextlib
import io
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from icfg.experiments.benchmarks.workload import Workload
from icfg.runtime.devices import default_device
from icfg.runtime.precision import training_dtype


class Measurement(NamedTuple):
    """The time and the peak memory of one benchmark."""

    seconds: float
    peak_gib: float  # This is the reserved GPU memory, or the process's resident memory in a CPU benchmark.


def timed(work: Callable[[], object], repeats: int = 1, warm_up: bool = False) -> float:
    """Return the median time of `repeats` runs, in seconds. Each run is timed until the device has finished."""
    warm_up_runs = 1 if warm_up else 0
    seconds = []
    for _ in range(warm_up_runs + repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[warm_up_runs:])


def matrix_rate(workload: Workload) -> float:
    """Measure the operations per second of a large matrix product, in the dtype that training uses."""
    device = default_device()
    side = 8192 if workload.cuda else 1536
    matrix = torch.randn(side, side, device=device, dtype=training_dtype("auto", device))
    products = 4

    def multiply() -> list[torch.Tensor]:
        return [matrix @ matrix for _ in range(products)]

    operations = products * 2 * side**3
    return operations / timed(multiply, repeats=3, warm_up=True)


def _measure_in_this_process(
    function: Callable[..., float | None], workload: Workload, limit: int, *arguments: Any
) -> Measurement:
    signal.alarm(limit)  # The alarm ends this process, even inside a compiler or a kernel.
    torch.hub.set_dir(workload.folder / "hub")
    compiled = tempfile.mkdtemp(dir=workload.folder) if workload.times_compiling else workload.folder / "compiled"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(compiled)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        seconds = function(workload, *arguments)
    if workload.cuda:
        peak_bytes = torch.cuda.max_memory_reserved()
    else:
        unit = 1 if sys.platform == "darwin" else 1024  # macOS reports bytes, and Linux reports KiB.
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Measurement(seconds or 0.0, peak_bytes / 2**30)


def measure(function: Callable[..., float | None], workload: Workload, *arguments: Any, limit: int = 0) -> Measurement:
    """Run `function(workload, *arguments)` in a new process. The function returns the seconds that it measured.

    The process is killed after `limit` seconds. A limit of 0 means no limit.
    """
    context = multiprocessing.get_context("spawn" if workload.cuda else "forkserver")  # CUDA does not survive a fork.
    if not workload.cuda:
        context.set_forkserver_preload(["icfg.experiments.benchmarks.suite", "diffusers.models.autoencoders"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure_in_this_process, function, workload, limit, *arguments).result()
