"""Draw curves of scores and losses, for a run's scores.png, for reports and for studies.

The functions import matplotlib when they are called, because importing it slows the start of every command.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from icfg.runtime.files import lock
from icfg.runtime.plots import write_plot
from icfg.storage.records import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A curve with more points than this has no markers, because they would hide the line.
MAX_MARKERS = 40


@dataclass(frozen=True)
class Curve:
    """One line of a plot.

    `label` names the line in a legend. `band` holds the lower and upper edges of a shaded band around the line.
    A `reference` curve, such as a published result, is dashed and has no markers.
    """

    x: Sequence[float]
    y: Sequence[float]
    colour: str = "C0"
    label: str | None = None
    band: tuple[Sequence[float], Sequence[float]] | None = None
    reference: bool = False


@dataclass(frozen=True)
class Panel:
    """The curves that are drawn together on one pair of axes."""

    axes: "Axes"
    curves: Sequence[Curve]
    x_label: str = "step"


def draw_curves(panels: Sequence[Panel], y_label: str, chance: float | None = None) -> None:
    """Draw a row of panels that show the same quantity. The caller adds titles and a legend.

    All panels get the same kind of y scale, which is chosen from their values. `chance` adds a horizontal line.
    """
    from matplotlib.ticker import EngFormatter, MaxNLocator

    values: list[float] = []
    for panel in panels:
        for curve in panel.curves:
            values.extend(curve.y)
    y_scale = "log" if _needs_log_scale(values) else "linear"

    for panel in panels:
        axes = panel.axes
        for curve in panel.curves:
            _draw_curve(axes, curve)
        if chance is not None:
            axes.axhline(chance, color="grey", linewidth=1, linestyle=":", label="chance")
        axes.set(xlabel=panel.x_label, yscale=y_scale)
        axes.grid(alpha=0.3)
        if panel.x_label == "step":
            # Steps are whole numbers, and 200k is easier to read than 200000.
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    panels[0].axes.set_ylabel(y_label, parse_math=False)


def save_score_curves(rows: list[Row], path: Path) -> None:
    """Write a PNG file with one panel for each metric. All rows must have the same protocol."""
    from matplotlib.figure import Figure

    first_row = rows[0]
    protocol = first_row["protocol"]
    metrics = protocol["metrics"]
    steps = [row["step"] for row in rows]

    figure = Figure(figsize=(4.2 * len(metrics), 3.4), layout="constrained")
    figure.suptitle(f"{protocol['samples']:,} samples, {protocol['weights']} weights", fontsize="medium")
    for number, metric in enumerate(metrics, start=1):
        axes = figure.add_subplot(1, len(metrics), number)
        curve = Curve(steps, [row[metric] for row in rows])
        label = f"{metric} (too few samples)" if metric in first_row["too_few_samples"] else metric
        chance = first_row.get(f"{metric}_by_chance")
        draw_curves([Panel(axes, [curve])], label, chance)
        if chance is not None:
            axes.legend()

    # Two jobs may finish at the same time, so only one may write the file at once.
    with lock(path.with_name(f".{path.name}.lock")):
        write_plot(path, figure, dpi=110)


def _draw_curve(axes: "Axes", curve: Curve) -> None:
    has_markers = not curve.reference and len(curve.x) <= MAX_MARKERS
    axes.plot(
        curve.x,
        curve.y,
        color=curve.colour,
        label=curve.label,
        linewidth=1.2,
        linestyle="--" if curve.reference else "-",
        marker="o" if has_markers else "",
        markersize=3.5,
    )
    if curve.band is not None:
        lower, upper = curve.band
        axes.fill_between(curve.x, lower, upper, color=curve.colour, alpha=0.2, linewidth=0)


def _needs_log_scale(values: Sequence[float]) -> bool:
    """Return whether all values are positive, and a linear axis would squeeze half of them into its lowest fifth."""
    array = np.array(values, dtype=float)
    finite = array[np.isfinite(array)]
    if finite.size == 0 or finite.min() <= 0:
        return False
    return bool(np.median(finite) < finite.max() / 5)
