"""Draw the report's curves and histograms, each as an SVG image for the page and as a PDF file for a paper."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from icfg.evaluation.curves import Curve, Panel, draw_curves
from icfg.experiments.report import legend
from icfg.experiments.report.blocks import Plot
from icfg.experiments.report.ownership import BLANK_SEAL
from icfg.experiments.report.runs import Entry, Group

# This is one column of a two-column paper, in inches. The legend adds to the height.
SIZE = (3.25, 2.15)
PAPER_COLOURS = ("#999999", "#000000")
_STYLE = {
    "font.family": legend.FONT,
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.linewidth": 0.5,
    "pdf.fonttype": 42,  # This is TrueType. Publishers refuse the default, Type 3.
    "svg.hashsalt": "icfg",  # With a fixed salt and no date, the same runs always give the same bytes.
}

Colours = Mapping[Entry, str]
# A series holds steps, and the value at each.
Series = tuple[Sequence[float], Sequence[float]]
Against = Literal["step", "device hours"]


def colours_of(groups: Sequence[Group]) -> Colours:
    """Give the runs of each group a colour of their own."""
    palette = [mpl.colormaps["tab20"](number) for number in (*range(0, 20, 2), *range(1, 20, 2))]
    if len(groups) > len(palette):
        palette = list(mpl.colormaps["turbo"](np.linspace(0, 1, len(groups))))
    return {entry: to_hex(palette[number]) for number, group in enumerate(groups) for entry in group.entries}


def curves(
    name: str,
    label: str,
    against: Against,
    series: Mapping[Entry, Series],
    groups: Sequence[Group],
    colours: Colours,
    published: Mapping[str, Mapping[int, float]] | None = None,
    chance: float | None = None,
) -> Plot | None:
    """Plot a line for each run, in the colour of its group. Returns None if no run has a point to show.

    `published` holds results by step, which are drawn for reference.
    """
    lines = []
    for group in groups:
        points = {entry: _points(entry, series[entry], against) for entry in group.entries if entry in series}
        drawn = [entry for entry, (x, _) in points.items() if x]
        for entry in drawn:
            # The legend names a group once, and only with those of its seeds that are drawn.
            lines.append(Curve(*points[entry], colours[entry], Group(drawn).name if entry is drawn[0] else None))
    if not lines:
        return None
    if published and against == "step":
        for (source, values), colour in zip(published.items(), PAPER_COLOURS, strict=True):
            lines.append(Curve(list(values), list(values.values()), colour, source, reference=True))

    with _axes() as (figure, axes):
        draw_curves([Panel(axes, lines, against)], "", chance)
        _label_y_axis(axes, label)
        for drawn_line in axes.lines:
            drawn_line.set(markersize=2.2 if np.size(drawn_line.get_xdata()) > 1 else 4, linewidth=1)
        axes.locator_params(axis="x", nbins=6 if against == "step" else 5)
        # The lines come in the order of the curves, and the line of chance is the last.
        names = [*(line.label for line in lines), "chance"]
        legend.add_legend(figure, [(text, line) for text, line in zip(names, axes.lines, strict=False) if text])
        return _plot(figure, name, f"{label} by {against.removesuffix('s')}")


def histograms(samples: Mapping[Group, tuple[np.ndarray, np.ndarray]], colours: Colours) -> Plot:
    """Plot a histogram of β for each group. `samples` holds each group's values of β and their weights."""
    bounds = [bound for group in samples for bound in group.entries[0].config.policy.bounds]
    values = np.concatenate([bounds, *(beta for beta, _ in samples.values())])
    edges = np.linspace(values.min() - 0.05, values.max() + 0.05, 48)
    # Groups with the same histogram share one line, because their lines would hide each other.
    alike: dict[tuple[float, ...], list[Group]] = {}
    for group, (beta, weights) in samples.items():
        shares, _ = np.histogram(beta, edges, weights=weights / weights.sum())
        alike.setdefault(tuple(shares), []).append(group)

    with _axes() as (figure, axes):
        entries: list[tuple[str, Artist]] = []
        for heights, groups in alike.items():
            colour = colours[groups[0].entries[0]]
            axes.stairs(heights, edges, color=colour, linewidth=1.2)
            entries.append((", ".join(group.name for group in groups), Line2D([], [], color=colour, linewidth=1.2)))
        axes.set(xlabel="β", yscale="log")
        axes.grid(alpha=0.3)
        _label_y_axis(axes, "share of captions")
        legend.add_legend(figure, entries)
        return _plot(figure, "beta-histogram", "β of the captions that are shown")


def _points(entry: Entry, series: Series, against: Against) -> Series:
    """Return the x and y values of a run's line. Points whose device hours are unknown are left out."""
    if against == "step":
        return series
    known = [(x, y) for step, y in zip(*series, strict=True) if (x := entry.device_hours(step)) is not None]
    return [x for x, _ in known], [y for _, y in known]


@contextmanager
def _axes() -> Iterator[tuple[Figure, Axes]]:
    """Yield a new figure. Within the block, the user's own matplotlib settings have no effect."""
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=SIZE, layout="constrained")
        yield figure, figure.add_subplot()


def _label_y_axis(axes: Axes, label: str) -> None:
    """Name the axis. A logarithmic one gets plain numbers at its ticks, and not powers of ten."""
    text = legend.drawable(label)
    if len(text) > 30:  # A longer label would be taller than the axes.
        text = text.replace(" (", "\n(")
    axes.set_ylabel(text, parse_math=False, family=legend.families_for(text.replace("\n", "")))
    if axes.get_yscale() == "log":
        low, high = axes.get_ylim()
        if high < 8 * low:
            axes.yaxis.set_major_locator(MaxNLocator(5))
        elif high < 300 * low:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_locator(NullLocator())


def _plot(figure: Figure, name: str, caption: str) -> Plot:
    pdf, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"Creator": BLANK_SEAL, "CreationDate": None})
    figure.set_layout_engine(None)  # The second format keeps the layout of the first, which saves a third of the time.
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(caption, "image/svg+xml", svg.getvalue(), name, pdf.getvalue())
