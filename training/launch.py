"""Training a config: locking its run, handling signals, and naming the last good checkpoint after an error."""

import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

from icfg.runtime import launcher, processes
from icfg.runtime.compile_cache import CompileCache
from icfg.runtime.errors import SharedError, UserError, describe, require
from icfg.runtime.nested import Settings
from icfg.runtime.paths import expand_input
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.job import settle
from icfg.training.loop import Trainer

VISIBILITY_TIMEOUT_SECONDS = 65  # By default, NFS caches the attributes of a directory for up to 60 s.


def train(config: Config, flags: Settings | None = None) -> None:
    """Start, resume or extend a run. Every rank must call this. A signal saves the run and raises `SystemExit`.

    `flags` are the settings that this command asks for by name. Only they overrule what earlier settings kept.
    """
    run = Run(expand_input(config.run_dir, "run_dir"))  # A config from Python has not been through the parser.
    config = settle(replace(config, run_dir=str(run.folder)))
    with ExitStack() as held:
        processes.all_ranks_wait_for_main(lambda: held.enter_context(run.writing()))
        processes.all_ranks_run(lambda: _require_shared_storage(run))
        processes.all_ranks_run(CompileCache(run.folder, processes.join().process_index).load)
        signal_number = _train_until_signal(Trainer(config, run, flags or {}))
    if signal_number:
        stopped = launcher.Stopped(signal_number)
        stopped.write_stop_file()
        processes.leave()
        raise stopped


def _require_shared_storage(run: Run) -> None:
    """Wait until this node sees the run. That takes time only where `runtime.nfs` has no effect, as with `nocto`."""
    deadline = time.monotonic() + VISIBILITY_TIMEOUT_SECONDS
    while not run.exists():
        require(
            time.monotonic() < deadline,
            f"not every machine sees {run.folder}: {socket.gethostname()} did not within "
            f"{VISIBILITY_TIMEOUT_SECONDS} s; put run_dir on storage that all nodes share",
        )
        time.sleep(0.2)
    run.require_checkpoints_in_place()


def _train_until_signal(trainer: Trainer) -> int:
    """Returns the number of the signal that any process has received, or 0."""
    run = trainer.run
    try:
        with launcher.stop_requests() as stop_signal:
            trainer.loop(lambda: bool(stop_signal()))
            trainer.close()  # This comes before any process exits, because a launcher then ends the others.
            signal_number = max(processes.all_ranks_gather(stop_signal))
            with suppress(OSError):  # Ctrl-C ends a `| tee` first.
                if signal_number:
                    processes.say(f"stopped and saved at step {trainer.step}; the same command resumes")
                elif trainer.config.optimizer.decay_steps:
                    processes.say(f"{run.folder} is finished at step {trainer.step}; --branch_from makes a longer run")
                else:
                    processes.say(f"{run.folder} is finished at step {trainer.step}; a larger train.steps extends it")
            return signal_number
    except (UserError, OSError) as error:
        trainer.saver.close()
        steps = run.steps()
        state = f"the last good checkpoint is {run.checkpoint_folder(steps[-1])}" if steps else "nothing was saved"
        error_class = SharedError if isinstance(error, SharedError) else UserError
        raise error_class(f"{describe(error)}; {state}") from error
    finally:
        trainer.close()
