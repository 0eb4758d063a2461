"""Writing checkpoints in the background, while training goes on."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from icfg.runtime import processes
from icfg.runtime.compile_cache import CompileCache
from icfg.runtime.errors import UserError, describe, warn
from icfg.runtime.nested import Settings
from icfg.storage.checkpoint import Tensors, write_checkpoint
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.run import Run
from icfg.training.pruning import prune


class Saver:
    """Saves and prunes checkpoints in the main process. Every rank must call `save`, `wait` and `prune`."""

    def __init__(self, run: Run, settings: Settings) -> None:
        self._run, self._settings = run, settings
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._last_save = time.monotonic()
        self._is_main = processes.join().is_main_process
        self._compile_cache = CompileCache(run.folder, processes.join().process_index)

    def is_due(self) -> bool:
        """Tell whether the clock asks for a checkpoint, or the last one failed and `save` has that to report."""
        failed = self._writing is not None and self._writing.done() and self._writing.exception() is not None
        overdue = time.monotonic() - self._last_save >= 60 * self._settings["train"]["save_minutes"]
        return self._is_main and (failed or overdue)

    def save(self, metadata: CheckpointMetadata, tensors: Callable[[], dict[str, Tensors]]) -> None:
        """Copy the tensors to host memory, and leave the writing to a thread. Also save newly compiled code."""

        def start_writing() -> None:
            self._wait_for_thread()
            copies = {name: _copied_to_host(group) for name, group in tensors().items()}
            self._writing = self._thread.submit(self._write, metadata, copies)
            self._last_save = time.monotonic()

        processes.all_ranks_wait_for_main(start_writing)
        processes.all_ranks_run(self._compile_cache.save)

    def wait(self) -> None:
        """Wait until the last checkpoint is on the disk. Raises if it could not be written."""
        processes.all_ranks_wait_for_main(self._wait_for_thread)

    def prune(self) -> None:
        processes.all_ranks_wait_for_main(self._prune)

    def close(self) -> None:
        """Let a checkpoint that is being written land, whatever else has gone wrong."""
        self._thread.shutdown()

    def _wait_for_thread(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _prune(self) -> None:
        try:
            prune(self._run, self._settings)
        except (UserError, OSError) as error:
            warn(f"old checkpoints were not pruned: {describe(error)}")

    def _write(self, metadata: CheckpointMetadata, tensors: dict[str, Tensors]) -> None:
        try:
            # A job that was scoring during a rewind may have added a row for discarded weights of this step.
            if any(row.get("step", 0) >= metadata.step for row in self._run.evaluations.read()):
                self._run.evaluations.rewind(metadata.step - 1)
            write_checkpoint(self._run.checkpoint_folder(metadata.step), metadata, tensors)
            self._run.note_saved(metadata.step)
        except (UserError, OSError) as error:
            raise UserError(f"step {metadata.step} could not be saved: {describe(error)}") from error
        finally:
            tensors.clear()
        self._prune()


def _copied_to_host(tensors: Tensors) -> Tensors:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
