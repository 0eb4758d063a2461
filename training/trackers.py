"""Sends metrics, scores and previews to TensorBoard and Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from accelerate import Accelerator
from PIL import Image

from icfg.runtime.errors import describe, warn
from icfg.runtime.files import naming_write_errors
from icfg.runtime.nested import Settings
from icfg.storage.records import Row
from icfg.storage.run import Run
from icfg.storage.scores import read_scores


class Trackers:
    """The trackers of one run. Only the main process opens them; in the others, every method does nothing.

    A score can arrive after rows of later steps: a stop or a failure postpones it. Both trackers lose data if it is
    simply logged at its step.
    """

    def __init__(self, accelerator: Accelerator, run: Run) -> None:
        self._accelerator, self._run = accelerator, run

    def open(self, step: int, settings: Settings) -> None:
        """Open the trackers to continue after `step`."""
        directory = self._run.folder.resolve()
        options = {
            "tensorboard": {"purge_step": step + 1},
            "wandb": {"id": self._run.id, "name": directory.name, "dir": directory, "resume": "allow"},
        }
        self._accelerator.init_trackers("icfg", init_kwargs=options)
        for tracker in self._accelerator.trackers:
            if tracker.name == "wandb":
                tracker.run.config.update(settings, allow_val_change=True)
                tracker.run.define_metric("step")
                tracker.run.define_metric("*", step_metric="step")

    def close(self) -> None:
        while self._accelerator.trackers:
            tracker = self._accelerator.trackers.pop()
            with self._warning_on_failure(tracker):
                tracker.finish()

    def log_metrics(self, row: Row) -> None:
        for tracker in self._accelerator.trackers:
            with self._warning_on_failure(tracker):
                _log_row(tracker, row)

    def log_score(self, row: Row) -> None:
        for tracker in self._accelerator.trackers:
            with self._warning_on_failure(tracker):
                _log_row(tracker, row)
                if tracker.name == "tensorboard":  # A point discards the later points of its series.
                    for later_row in self._read_later_scores(row):
                        _log_row(tracker, later_row)

    def log_previews(self, step: int, images: list[Image.Image]) -> None:
        for tracker in self._accelerator.trackers:
            with self._warning_on_failure(tracker):
                if tracker.name == "wandb":
                    import wandb  # This package is optional.

                    _log_to_wandb(tracker.run, {"previews": [wandb.Image(image) for image in images]}, step)
                else:
                    tracker.log_images({"previews": np.array(images)}, step=step, dataformats="NHWC")

    def _read_later_scores(self, row: Row) -> list[Row]:
        rows = [other for other in read_scores(self._run.evaluations) if other["protocol"] == row["protocol"]]
        return sorted((other for other in rows if other["step"] > row["step"]), key=lambda other: other["step"])

    @contextmanager
    def _warning_on_failure(self, tracker: Any) -> Iterator[None]:
        """Turn a tracker's error into a warning, because the run's own files hold the same data."""
        try:
            with naming_write_errors(self._run.folder / tracker.name):
                yield
        except Exception as error:
            warn(f"the tracker {tracker.name} failed: {describe(error)}")


def _log_row(tracker: Any, row: Row) -> None:
    numbers = {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}
    if tracker.name == "wandb":
        _log_to_wandb(tracker.run, numbers, row["step"])
    else:
        tracker.log(numbers, step=row["step"])


def _log_to_wandb(wandb_run: Any, values: dict[str, Any], step: int) -> None:
    """Log `values` with the key "step", which is the x-axis of all charts.

    W&B drops a row whose internal step is below its counter. Such a row gets a new internal step of its own. Any
    other row uses the training step, which W&B's image slider shows.
    """
    counter = wandb_run.step
    is_late = step < counter
    wandb_run.log({**values, "step": step}, step=counter + 1 if is_late else step, commit=is_late)
