"""Write a study's results as tables and a plot. Each row of results has a variant, a sampling, a seed and a step."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

from matplotlib.figure import Figure

from icfg.evaluation.curves import Curve, Panel, draw_curves
from icfg.experiments.plans import markdown
from icfg.experiments.report.intervals import paired_interval
from icfg.runtime.files import lock, write_text
from icfg.runtime.plots import write_plot
from icfg.storage.records import Row

COSTS = ("TFLOP", "seconds", "network_evaluations")
HELD_OUT_LOSS = "val_loss_ema"


class Condition(NamedTuple):
    """The labels of one line in a table. The results under these labels differ only in their seed."""

    variant: str
    sampling: str
    step: int


BySeed = dict[int, float]
# The inner key is the name of a quantity: a cost, the held-out loss or a metric.
Results = dict[Condition, dict[str, BySeed]]
# By variant and quantity, a digest of what it was measured against. Two values compare only if these are equal.
Bases = dict[tuple[str, str], str]
NOT_COMPARABLE = "does not compare"


def write_results(rows: list[Row], bases: Bases, too_few: set[str], out: Path) -> None:
    """Write study.jsonl, study.md and study.png into the folder `out`, and print the tables.

    `too_few` names the metrics that were taken on too few samples.
    """
    results, chance_levels = _collect(rows)
    omitted_steps = _remove_incomplete_results(results)
    if not results:
        return
    names: list[str] = []
    for quantities in results.values():
        names += [name for name in quantities if name not in names]
    measures = [name for name in names if name not in COSTS]
    metrics = [name for name in measures if name != HELD_OUT_LOSS]

    sections = [f"## Mean ± standard deviation over the seeds\n\n{_table_of_means(results, names)}"]
    for variant, steps in omitted_steps.items():
        listed = ", ".join(f"{step:,}" for step in sorted(steps))
        sections.append(f"Values of {variant} that some of its seeds lack are omitted, at these steps: {listed}.\n")
    for label in ("variant", "sampling"):
        baseline = rows[0][label]
        table = _table_of_differences(results, bases, measures, label, baseline)
        if table:
            title = f"Difference from {label} {baseline}, with its 95% interval over paired seeds"
            sections.append(f"## {title}\n\n{table}")
    for name in metrics:
        if name in too_few:
            sections.append(f"{name} was taken on too few samples, so it is finite but much too high.\n")
    for name in measures:
        if len({basis for (_, quantity), basis in bases.items() if quantity == name}) > 1:
            cause = (
                "data, encoders, noise schedule or draws" if name == HELD_OUT_LOSS else "data or evaluation settings"
            )
            sections.append(f"{name} does not compare between all variants, because their {cause} differ.\n")
    text = "\n".join(sections)

    # Two jobs may finish at the same time, so only one may write the files at once.
    with lock(out / ".study.lock"):
        write_text(out / "study.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        write_text(out / "study.md", text)
        # The plot shows the held-out loss only if the study has no metric.
        _save_plot(results, metrics or measures, chance_levels, out / "study.png")
    print(text)


def _collect(rows: list[Row]) -> tuple[Results, dict[str, float]]:
    """Return the rows' values by condition, and the chance level of each metric that has one."""
    results: Results = defaultdict(lambda: defaultdict(dict))
    chance_levels = {}
    for row in rows:
        condition = Condition(row["variant"], row["sampling"], row["step"])
        for name, value in row.items():
            if name.endswith("_by_chance"):
                chance_levels[name.removesuffix("_by_chance")] = value
            elif name not in (*Condition._fields, "seed"):
                results[condition][name][row["seed"]] = value
    return results, chance_levels


def _remove_incomplete_results(results: Results) -> dict[str, set[int]]:
    """Remove each value that some seed of its variant lacks, and return the affected steps by variant."""
    seeds: dict[str, set[int]] = defaultdict(set)
    for condition, quantities in results.items():
        seeds[condition.variant].update(*quantities.values())
    omitted_steps: dict[str, set[int]] = defaultdict(set)
    for condition, quantities in list(results.items()):
        for name in [name for name, by_seed in quantities.items() if by_seed.keys() != seeds[condition.variant]]:
            del quantities[name]
            omitted_steps[condition.variant].add(condition.step)
        if not quantities:
            del results[condition]
    return omitted_steps


def _table_of_means(results: Results, names: list[str]) -> str:
    lines = []
    for condition, quantities in results.items():
        # Every row has a count of operations, so this counts all seeds.
        seed_count = len(quantities["TFLOP"])
        cells = [_format_mean(quantities[name]) for name in names]
        lines.append([*map(str, condition), str(seed_count), *cells])
    return markdown([*Condition._fields, "seeds", *names], lines)


def _format_mean(by_seed: BySeed) -> str:
    values = list(by_seed.values())
    if not values:
        return ""
    mean = statistics.fmean(values)
    if len(set(values)) == 1:
        return f"{mean:.4g}"
    return f"{mean:.4g} ± {statistics.stdev(values):.2g}"


def _table_of_differences(
    results: Results, bases: Bases, names: list[str], label: Literal["variant", "sampling"], baseline: str
) -> str:
    """Compare each condition with the one whose `label` is `baseline` and whose other labels are the same.

    The result is an empty string if there is no difference to show.
    """
    lines = []
    for condition, quantities in results.items():
        if label == "variant":
            baseline_condition = condition._replace(variant=baseline)
        else:
            baseline_condition = condition._replace(sampling=baseline)
        if baseline_condition not in results:
            continue
        cells = [_format_difference(quantities[name], results[baseline_condition][name]) for name in names]
        for index, name in enumerate(names):
            if cells[index] and bases[condition.variant, name] != bases[baseline_condition.variant, name]:
                cells[index] = NOT_COMPARABLE
        if any(cells):
            lines.append([*map(str, condition), *cells])
    return markdown([*Condition._fields, *names], lines) if lines else ""


def _format_difference(values: BySeed, baseline: BySeed) -> str:
    differences = [values[seed] - baseline[seed] for seed in values if seed in baseline]
    if len(differences) < 2 or not any(differences):
        return ""
    mean, half_width = paired_interval(differences)
    return f"{mean:+.3g} ± {half_width:.2g}"


def _save_plot(results: Results, names: list[str], chance_levels: dict[str, float], path: Path) -> None:
    """Draw a row of panels for each quantity, a column for each sampling, and a curve for each variant."""
    samplings = list(dict.fromkeys(condition.sampling for condition in results))
    width = max(6.6, 2 + 2.6 * len(samplings))
    figure = Figure(figsize=(width, 2.8 * len(names)), layout="constrained")
    grid = figure.subplots(len(names), len(samplings), sharex=True, sharey="row", squeeze=False)
    for name, row_of_axes in zip(names, grid, strict=True):
        panels = []
        for sampling, axes in zip(samplings, row_of_axes, strict=True):
            axes.set_title(sampling)
            panels.append(Panel(axes, _variant_curves(results, name, sampling)))
        draw_curves(panels, name, chance_levels.get(name))

    # The panels repeat the same labels, and the legend lists each label once.
    lines_by_label = {}
    for axes in figure.axes:
        axes.label_outer()
        for line in axes.lines:
            lines_by_label[line.get_label()] = line
    figure.legend(handles=list(lines_by_label.values()), loc="outside right upper")
    write_plot(path, figure, dpi=90)


def _variant_curves(results: Results, name: str, sampling: str) -> list[Curve]:
    """Return a curve for each variant. Its line is the mean over the seeds, and its band spans their range."""
    variants = dict.fromkeys(condition.variant for condition in results)
    curves = []
    for number, variant in enumerate(variants):
        steps, means, lowest, highest = [], [], [], []
        for condition, quantities in results.items():
            values = list(quantities[name].values())
            if values and condition.variant == variant and condition.sampling == sampling:
                steps.append(condition.step)
                means.append(statistics.fmean(values))
                lowest.append(min(values))
                highest.append(max(values))
        curves.append(Curve(steps, means, colour=f"C{number}", label=variant, band=(lowest, highest)))
    return curves
