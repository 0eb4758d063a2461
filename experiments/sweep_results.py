"""What a sweep shows of its scores: a table, a plot of their front, and a sheet of each cell's images."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from icfg.experiments.plans import markdown
from icfg.runtime import processes
from icfg.runtime.files import digest, write_text
from icfg.runtime.plots import write_plot
from icfg.storage.grids import labelled_grid
from icfg.storage.records import Row
from icfg.storage.scores import best, format_score, metric_info, too_few_mark

TABLE, FRONT, SHEET, IMAGES = "sweep.md", "front.png", "sweep-images.png", "sweep-images"
FRONT_FILES = (FRONT, "front.pdf")
RESULT_FILES = (TABLE, *FRONT_FILES, SHEET, IMAGES)
MAX_SHEET_ROWS = 48  # Of a larger sweep, the sheet shows the best cells.


@dataclass(frozen=True, eq=False)
class Result:
    """A cell's value on each axis, and its row of scores."""

    values: dict[str, Any]
    row: Row

    @property
    def label(self) -> str:
        return cell_label(self.values)

    @property
    def images_file(self) -> str:
        """The place of its images in the sweep's folder. The digest keeps those of other protocols apart."""
        readable = re.sub(r"[^A-Za-z0-9.=-]+", "_", self.label.replace(" = ", "="))[:80]
        return f"{IMAGES}/{readable}-{digest(self.row['protocol'])[:8]}.png"


def cell_label(values: dict[str, Any]) -> str:
    return ", ".join(f"{key.partition('.')[2]} = {value}" for key, value in values.items())


def write_results(results: Sequence[Result], prompts: Sequence[str], out: Path) -> str:
    """Write the table, the sheet and the front. Returns the table. `prompts` are those of each cell's images."""
    best_row = best([result.row for result in results])
    winner = next(result for result in results if result.row is best_row)
    table = _tabulate(results, winner)
    write_text(out / TABLE, table)
    _draw_sheet(results, winner, prompts, out)
    _draw_front(results, winner, out)
    return table


def _title(row: Row) -> str:
    return f"Step {row['step']:,}, {row['protocol']['weights']} weights, {row['protocol']['samples']:,} samples"


def _tabulate(results: Sequence[Result], winner: Result) -> str:
    axes = list(dict.fromkeys(key for result in results for key in result.values))
    metrics = winner.row["protocol"]["metrics"]

    def line(result: Result) -> list[str]:
        row = result.row
        settings = [
            str(row["protocol"][section].get(name, "")) for section, _, name in (key.partition(".") for key in axes)
        ]
        costs = [str(row["network_evaluations"]), f"{1000 * row['seconds_an_image']:.3g}"]
        mark = "**best**" if result is winner else ""
        return [*settings, *(f"{row[metric]:.4g}" for metric in metrics), *costs, mark]

    scores = [metric + too_few_mark(winner.row, metric) for metric in metrics]
    header = [*axes, *scores, "network evaluations", "ms an image", f"by {metrics[0]}"]
    return f"{_title(winner.row)}\n\n{markdown(header, list(map(line, results)))}"


def _draw_sheet(results: Sequence[Result], winner: Result, prompts: Sequence[str], out: Path) -> None:
    """Draw a row for each cell, with its settings and scores at the left."""
    metrics = winner.row["protocol"]["metrics"]
    descending = not metric_info(winner.row, metrics[0]).lower_is_better
    shown = sorted(results, key=lambda result: result.row[metrics[0]], reverse=descending)[:MAX_SHEET_ROWS]
    rows, labels = [], []
    for result in (result for result in results if result in shown):
        with Image.open(out / result.images_file) as strip:
            side = strip.height
            rows.append([strip.crop((left, 0, left + side, side)) for left in range(0, strip.width, side)])
        mark = "BEST: " if result is winner else ""
        labels.append(f"{mark}{result.label}\n{format_score(result.row, metrics[0])}")
    labelled_grid(rows, labels, prompts).save(out / SHEET)


def pareto_front(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the (match, distance) pairs that no other beats in both."""
    front: list[tuple[float, float]] = []
    for match, distance in sorted(points, key=lambda point: (-point[0], point[1])):
        if not front or distance < front[-1][1]:
            front.append((match, distance))
    return front


def _draw_front(results: Sequence[Result], winner: Result, out: Path) -> None:
    """Draw Figure 2: a distance against a match, with a line along w for each combination of the other axes."""
    metrics = winner.row["protocol"]["metrics"]
    info = {name: metric_info(winner.row, name) for name in metrics}
    distances = [name for name in metrics if info[name].lower_is_better]
    matches = [name for name in metrics if name not in distances]
    if not (distances and matches):
        processes.say(f"no {FRONT}: it needs a metric that is better when lower, and one that is better when higher")
        for name in FRONT_FILES:  # An earlier front would show other scores than the table.
            (out / name).unlink(missing_ok=True)
        return
    points = {result: (result.row[matches[0]], result.row[distances[0]]) for result in results}
    lines = defaultdict(list)
    for result, point in points.items():
        lines[cell_label({key: value for key, value in result.values.items() if key != "guidance.w"})].append(point)
    front = pareto_front(list(points.values()))

    plot_inches, legend_inches = max(4.4, 0.6 + 0.18 * len(front)), 0.2 * math.ceil((len(lines) + 2) / 3)
    figure = Figure(figsize=(9, plot_inches + legend_inches), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*front, strict=True), color="0.85", lw=7, label="front")
    for label, line in lines.items():
        axes.plot(*zip(*line, strict=True), marker="o", label=label or "along w")
    axes.plot(*points[winner], "k*", markersize=15, fillstyle="none", label=f"best {info[metrics[0]].label}")
    # The labels stand in a column at the right, in the order of their points, so that none hides another.
    labels = {point: result.label for result, point in reversed(points.items())}
    for number, point in enumerate(front):
        axes.annotate(
            labels[point],
            point,
            xytext=(1.03, (len(front) - number - 0.5) / max(len(front), 6)),
            textcoords="axes fraction",
            va="center",
            fontsize="small",
            parse_math=False,
            arrowprops={"arrowstyle": "-", "color": "0.5", "linewidth": 0.6, "linestyle": ":", "relpos": (0, 0.5)},
        )
    x_label, y_label = (info[name].label + too_few_mark(winner.row, name) for name in (matches[0], distances[0]))
    axes.set(xlabel=x_label, ylabel=y_label, title=_title(winner.row))
    for text in figure.legend(loc="outside lower center", ncols=3, fontsize="small").get_texts():
        text.set_parse_math(False)
    for name in FRONT_FILES:
        write_plot(out / name, figure, dpi=110)
