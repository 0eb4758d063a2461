"""Handles what a command and its launcher exchange: flags, signals and the exit status. It does not import torch."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from icfg.runtime.errors import require, warn_for_all

_HAS_LAUNCHER = "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
_LAUNCHER_PID = os.getppid() if _HAS_LAUNCHER else None
# These flags of `accelerate launch` have no effect here. Each maps to the setting to use instead.
_IGNORED_FLAGS = {
    "mixed_precision": "--train.precision, or --sampler.precision",
    "dynamo_backend": "--compile",
    "gradient_accumulation_steps": "--train.accumulate",
    "gradient_clipping": "--optimizer.clip_norm",
}


class Stopped(SystemExit):
    """Raised when a signal ends the work early. What was done is saved. The exit status is 128 plus the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)

    def write_stop_file(self) -> None:
        """Write the exit status to the file that ICFG_STOP_FILE names, because launchers report every failure as 1."""
        if path := os.environ.get("ICFG_STOP_FILE"):
            with suppress(OSError):  # The exit status still reports the stop.
                Path(path).write_text(f"{self.code}\n")


@contextmanager
def _handling_signals(numbers: list[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for these signals and for SIGHUP, and restore the previous handlers afterwards."""
    # nohup ignores SIGHUP so that the job outlives its terminal. In that case SIGHUP stays ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers = [*numbers, signal.SIGHUP]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Exit at once on SIGTERM, SIGUSR1 or SIGHUP, with status 128 plus the signal. This damages no file.

    A job with several processes installs no handler, because a process may be waiting for the others inside torch,
    where Python would not run one. The signal then kills the process, and a shell reports the same status.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        yield
        return
    command_pid = os.getpid()

    def exit_at_once(number: int, frame: object) -> None:
        if os.getpid() == command_pid:  # A forked worker inherits this handler, and must not write the file.
            Stopped(number).write_stop_file()
        os._exit(128 + number)

    with _handling_signals([signal.SIGTERM, signal.SIGUSR1], exit_at_once):
        yield


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the number of the signal that asked the job to stop, or 0 if none did.

    A second Ctrl-C interrupts at once. The launcher's death counts as SIGHUP, because SIGUSR1 kills a launcher without
    reaching the processes that it started.
    """
    received: list[int] = []

    def record_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def stop_signal() -> int:
        if received:
            return received[0]
        launcher_died = _LAUNCHER_PID is not None and os.getppid() != _LAUNCHER_PID
        return int(signal.SIGHUP) if launcher_died else 0

    with _handling_signals([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], record_signal):
        yield stop_signal


def warn_of_ignored_flags() -> None:
    """Warn about each flag of `accelerate launch` that was given but has no effect here.

    The launcher puts some of these flags in the environment. The `gradient_` flags appear only on its command line.
    """
    typed_flags = set()
    if _LAUNCHER_PID is not None:
        with suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{_LAUNCHER_PID}/cmdline").read_bytes()).split("\0")
            typed_flags = {word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    for flag, setting in _IGNORED_FLAGS.items():
        value = os.environ.get(f"ACCELERATE_{flag.upper()}", "yes" if flag in typed_flags else "no")
        if value.lower() not in ("no", "1"):
            warn_for_all(f"the launcher's --{flag} has no effect here; use {setting}")


def require_plain_data_parallelism() -> None:
    """Refuse FSDP, DeepSpeed and Megatron-LM.

    With them, Accelerate would replace the network's weights with shards that the optimizer and the EMA do not know.
    """
    for name in ("fsdp", "deepspeed", "megatron_lm"):
        require(
            os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() != "true",
            f"the launcher's --use_{name} is not supported; launch with --config_file configs/launch/multi_gpu.yaml",
        )
