"""The training and held-out losses: their curves, and their last values."""

from collections.abc import Iterator, Sequence

import numpy as np

from icfg.experiments.report import plots
from icfg.experiments.report.blocks import Block, Gallery, Heading, Table
from icfg.experiments.report.digits import even
from icfg.experiments.report.runs import Entry, Group

# A curve with more points than this is averaged over neighbouring steps.
MAX_POINTS = 400

_LABELS = {"loss": "training loss", "val_loss": "held-out loss", "val_loss_ema": "held-out loss of the EMA"}
_FILES = {"loss": "training-loss", "val_loss": "held-out-loss", "val_loss_ema": "held-out-loss-ema"}


def loss_curves(groups: Sequence[Group], colours: plots.Colours, against: plots.Against) -> Iterator[Gallery]:
    """Yield a gallery with a plot of each loss that any run has logged."""
    entries = [entry for group in groups for entry in group.entries if entry.log]
    images = []
    for key, label in _LABELS.items():
        series = {entry: _averaged(*_logged(entry, key)) for entry in entries}
        if plot := plots.curves(
            f"{_FILES[key]}-by-{against.replace(' ', '-')}", label, against, series, groups, colours
        ):
            images.append(plot)
    if images:
        note = "The losses of two runs do not always compare. See the section Loss." if len(groups) > 1 else ""
        yield Gallery("Losses", images, note)


def loss_section(entries: Sequence[Entry]) -> Iterator[Block]:
    """Yield the last losses of runs that have a log, and say when losses compare."""
    yield Heading("Loss")
    yield (
        "The training loss is taken at each run's own β and with its own objective. The held-out loss is the error "
        "of the predicted noise at β = 1, and compares only between runs with the same data, encoders, noise "
        f"schedule and validation draws. A curve of more than {MAX_POINTS} points is averaged over neighbouring steps."
    )
    columns = [even([_last(entry, key) for entry in entries], significant=4) for key in _LABELS]
    rows = [[entry.name, *cells] for entry, *cells in zip(entries, *columns, strict=True)]
    yield Table("last-losses", "The last that were logged", ["run", *_LABELS.values()], rows)


def _logged(entry: Entry, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps at which the run has logged a loss, and its values there."""
    known = ~np.isnan(entry.log[key])
    return entry.log["step"][known], entry.log[key][known]


def _last(entry: Entry, key: str) -> float | None:
    _, values = _logged(entry, key)
    return float(values[-1]) if len(values) else None


def _averaged(steps: np.ndarray, values: np.ndarray) -> plots.Series:
    """Return at most MAX_POINTS steps and their values. Each is the mean over a window of neighbouring steps."""
    if len(steps) <= MAX_POINTS:
        return steps.tolist(), values.tolist()
    edges = np.linspace(0, len(steps), MAX_POINTS + 1).astype(int)
    mean_steps, means = (np.add.reduceat(each, edges[:-1]) / np.diff(edges) for each in (steps, values))
    return mean_steps.tolist(), means.tolist()
