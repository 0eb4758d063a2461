"""What the user sees of a run: metrics.jsonl, the trackers, the progress bar and the previews."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
from accelerate import Accelerator

from icfg.runtime import processes
from icfg.runtime.errors import SharedError, describe, warn
from icfg.runtime.nested import Settings
from icfg.storage.grids import captioned_grid
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.training.loss_watch import LossWatch
from icfg.training.progress import REQUESTS, Progress, Reports
from icfg.training.sections import TrainConfig
from icfg.training.step import Statistics
from icfg.training.trackers import Trackers
from icfg.training.validation import Validator

MAX_SKIPPED_IN_A_ROW = 25  # fp16's loss scale may need 16 halvings.


class Monitor:
    """Follows the steps of one run, and writes what it sees. Every rank has one; only the main process writes."""

    def __init__(
        self,
        config: TrainConfig,
        accelerator: Accelerator,
        run: Run,
        validator: Validator,
        progress: Progress,
        dtype: torch.dtype,
        first_term: str,
    ) -> None:
        self._config, self._accelerator, self._run, self._validator = config, accelerator, run, validator
        self.progress = progress
        self._trackers = Trackers(accelerator, run)
        self._reports = Reports(accelerator.device)
        self._scales_loss = dtype == torch.float16  # Then some skipped updates are normal: they find the loss scale.
        self._loss_watch = LossWatch(first_term, run.metrics.read() if accelerator.is_main_process else [])

    def open_trackers(self, step: int, settings: Settings) -> None:
        """Open the trackers to go on after `step`. Only the main process calls this."""
        self._trackers.open(step, settings)

    def close(self) -> None:
        self._trackers.close()

    @contextmanager
    def showing(self, step: int) -> Iterator[None]:
        """Start the clock after `step`, and show a progress bar during the block."""
        self._clock_started, self._clock_step = time.perf_counter(), step
        options = {"total": self._config.steps, "initial": step, "unit": "step", "smoothing": 0.05}
        with processes.progress(None, "training", log_lines=False, **options) as self._bar:  # `log` prints the lines.
            yield

    def add_step(self, step: int, statistics: Statistics, stop: bool, save: bool) -> set[str]:
        """Share a step's statistics and this process's requests. Returns the requests of all that have arrived."""
        self._reports.send(statistics, stop, save)
        self._bar.update()
        return self._receive(step, everything=False)

    @contextmanager
    def pausing(self, step: int) -> Iterator[set[str]]:
        """Wait for the steps so far, and stop their clock during the block. Yields the requests that came meanwhile."""
        requests = self._receive(step, everything=True)
        seconds = time.perf_counter() - self._clock_started
        self._seconds_a_step = seconds / (step - self._clock_step)
        self.progress.seconds += seconds
        self.progress.device_seconds += seconds * self._accelerator.num_processes
        yield requests
        self._clock_started, self._clock_step = time.perf_counter(), step

    def _receive(self, step: int, everything: bool) -> set[str]:
        requests = set()
        limit = MAX_SKIPPED_IN_A_ROW if self._scales_loss else min(MAX_SKIPPED_IN_A_ROW, self._config.steps)
        for report in self._reports.receive(everything):
            self.progress.add(report)
            if not report["skipped"]:
                self._loss_watch.add(step, report)
            requests |= {request for request in REQUESTS if report[request]}
            if self.progress.skipped_in_a_row >= limit:
                streak = self.progress.skipped_in_a_row
                raise SharedError(f"the gradient was not finite in {streak} steps in a row, up to step {step}")
        return requests

    def log(self, step: int, lr: float, validate: bool) -> None:
        """Write and show a row. Every rank must call this."""
        row: Row = {"step": step, **self.progress.take_row(), "lr": lr}
        row["images_per_second"] = self._config.batch_size / self._seconds_a_step
        if validate:
            row |= self._validator.held_out_losses()
        processes.all_ranks_wait_for_main(lambda: self._write(row))

    def _write(self, row: Row) -> None:
        self._run.metrics.append(row)
        self._trackers.log_metrics(row)
        shown = [name for name in row if name in ("loss", "val_loss") or name.startswith("loss_")]
        losses = [f"{name} {row[name]:.4f}" for name in shown if row[name] is not None]
        summary = "  ".join([*losses, f"{row['images_per_second']:,.1f} images/s"])
        left = timedelta(seconds=round((self._config.steps - row["step"]) * self._seconds_a_step))
        self._bar.set_postfix_str(summary, refresh=False)
        with suppress(OSError):  # Ctrl-C ends a `| tee` first, and the run has yet to be saved.
            if self._bar.disable:
                processes.say(f"step {row['step']:>7}  {summary}  {left} left")
            if row["skipped"] and not self._scales_loss:
                warn(f"skipped {row['skipped']} of the updates up to step {row['step']}: the gradient was not finite")

    def track(self, row: Row) -> None:
        """Send a row of evaluations.jsonl to the trackers, which only the main process has."""
        self._trackers.log_score(row)

    def preview(self, step: int) -> None:
        """Save a grid of preview images. Every rank must call this."""
        processes.all_ranks_wait_for_main(lambda: self._save_previews(step))

    def _save_previews(self, step: int) -> None:
        try:
            images, prompts = self._validator.previews(step)
            captioned_grid(images, prompts).save(self._run.folder / "previews" / f"step-{step:09d}.png")
            self._trackers.log_previews(step, images)
        except Exception as error:  # A preview is not worth a run.
            warn(f"no preview at step {step}: {describe(error)}")
