"""The Accelerate processes of one job: who they are, and how they share work and failure.

A function whose name begins with `all_ranks_` is a collective: every process must call it, in the same order.
"""

import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.nn  # noqa: F401  (imported after joining, its default arguments would keep the group alive)
from accelerate import PartialState
from tqdm import tqdm

from icfg.runtime import nfs
from icfg.runtime.devices import default_device
from icfg.runtime.errors import SharedError, UserError, describe
from icfg.runtime.files import naming_write_errors
from icfg.runtime.progress import ProgressLog

T = TypeVar("T")
GPU_TIMEOUT = timedelta(minutes=10)  # For NCCL, which only the training steps use.
HOST_TIMEOUT = timedelta(days=1)  # For all other waiting, where the death of a process is noticed at once.


def join() -> PartialState:
    """Join the job, on CUDA or else on the CPU."""
    if PartialState._shared_state:
        return PartialState()
    cpu = default_device().type == "cpu"
    return PartialState(cpu=cpu, timeout=HOST_TIMEOUT if cpu else GPU_TIMEOUT)


@cache
def _host_group() -> Any:
    """Return a Gloo group of all the processes. Waiting in it is not subject to NCCL's time-out."""
    try:
        return dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    except RuntimeError as error:
        raise UserError(
            f"the processes could not connect to each other ({describe(error)[:160]}); "
            "set GLOO_SOCKET_IFNAME to the network interface between the machines, such as eth0"
        ) from error


def leave() -> None:
    """End the job in order. After a failure, exit without it: the others may never get here."""
    if dist.is_initialized():
        _host_group.cache_clear()
        gc.collect()  # A trainer left in a cycle keeps the group's threads alive, which can abort the exit.
        join().destroy_process_group()


def share(items: Sequence[T]) -> Sequence[T]:
    """Return this process's share of the items."""
    state = join()
    return items[state.process_index :: state.num_processes]


def all_ranks_gather(work: Callable[[], T]) -> list[T]:
    """Run `work` in every process and give each all the results. If it fails in one, it fails in all.

    `work` must not communicate: a process that has failed would leave the others waiting.

    Afterwards, every process sees the files that any process has written through `runtime.files`, also on NFS.
    """
    count = join().num_processes
    group = _host_group() if count > 1 else None
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # After running out of memory, let go of the tensors.
        failure = error
    outcome = result, None if failure is None else describe(failure), nfs.pop_recorded_directories()
    outcomes: list[Any] = [outcome] * count
    if group is not None:
        dist.all_gather_object(outcomes, outcome, group)
        nfs.revalidate_directories(directory for _, _, directories in outcomes for directory in directories)
    if failure is not None and not isinstance(failure, UserError | OSError):
        raise failure  # A bug keeps its traceback.
    for _, message, _ in outcomes:
        if message is not None:
            raise SharedError(message) from failure
    return [result for result, _, _ in outcomes]


def all_ranks_run(work: Callable[[], T]) -> T:
    """Run `work` in every process, each of which keeps its own result. If it fails in one, it fails in all."""
    results: list[T] = []
    all_ranks_gather(lambda: results.append(work()))
    return results[0]


def all_ranks_wait_for_main(work: Callable[[], T]) -> T:
    """Run `work` in the main process, the one writer, and give every process its result or its failure."""
    return all_ranks_gather(work if join().is_main_process else lambda: None)[0]  # type: ignore[return-value]


def say(message: str) -> None:
    """Print once for the whole job, above any progress bar."""
    if join().is_main_process:
        with naming_write_errors("standard output"):
            tqdm.write(message)


def progress(items: Iterable[Any] | None, label: str, log_lines: bool = True, **options: Any) -> "tqdm[Any]":
    """Show the main process's progress: as a bar on a terminal, and otherwise as periodic lines if `log_lines` is true.

    It uses stdout, as launchers pipe stderr.
    """
    is_main, is_terminal = join().is_main_process, sys.stdout.isatty()
    if is_main and log_lines and not is_terminal:
        return ProgressLog(items, label, **options)
    hidden = not (is_main and is_terminal)
    return tqdm(items, label, file=sys.stdout, disable=hidden, leave=False, dynamic_ncols=True, **options)
