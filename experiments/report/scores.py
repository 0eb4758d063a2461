"""The scores of every checkpoint: their curves, their tables, and the differences between groups."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from icfg.experiments.report import comparison, plots
from icfg.experiments.report.blocks import Block, Cell, Gallery, Heading, Table
from icfg.experiments.report.digits import Number, decimals_for, with_best_in_bold
from icfg.experiments.report.protocols import Protocol
from icfg.experiments.report.runs import Group, describe_omitted_steps, split_by_common_steps
from icfg.storage.scores import best

# The page folds a table with more rows, and the table's own LaTeX file gets about this many of them.
MAX_ROWS = 30


def score_curves(protocol: Protocol, colours: plots.Colours, against: plots.Against) -> Iterator[Gallery]:
    """Yield a gallery with a plot of each metric. Scores of one step alone make no curve."""
    images = []
    for metric, info in protocol.metrics.items():
        rows = protocol.get_rows(metric)
        if len({row["step"] for row in rows}) < 2 and not protocol.published("fid"):
            continue
        series = {
            entry: (list(by_step), [row[metric] for row in by_step.values()])
            for entry, by_step in protocol.scores[metric].items()
        }
        name, chance = protocol.file_name(f"by {against}", metric), rows[0].get(f"{metric}_by_chance")
        published = protocol.published(metric)
        if plot := plots.curves(name, info.label, against, series, protocol.groups, colours, published, chance):
            images.append(plot)
    if images:
        yield Gallery(protocol.title or "Scores", images)


def difference_section(protocols: Sequence[Protocol]) -> Iterator[Block]:
    """Yield each group's scores minus those of the first group, for each metric that two groups or more have."""
    tables: list[Table] = []
    for protocol in protocols:
        for metric in protocol.metrics:
            common_steps = split_by_common_steps(protocol.groups, protocol.scores[metric])
            if len(common_steps) > 1:
                tables.append(_difference_table(protocol, metric, common_steps, folded=bool(tables)))
    if tables:
        yield from (Heading("Differences and their intervals"), comparison.METHODS)
        yield from tables


def checkpoint_section(protocols: Sequence[Protocol]) -> Iterator[Block]:
    if protocols:
        yield Heading("Scores of every checkpoint")
        yield "The best value of these runs is bold, unless the table has a better one from the paper."
    for protocol in protocols:
        for metric in protocol.metrics:
            yield _checkpoint_table(protocol, metric)


def _checkpoint_table(protocol: Protocol, metric: str) -> Table:
    info = protocol.metrics[metric]
    values = {
        entry: {step: row[metric] for step, row in rows.items()} for entry, rows in protocol.scores[metric].items()
    }
    ours = [(entry.name, step, value) for entry, by_step in values.items() for step, value in by_step.items()]
    published = protocol.published(metric)
    theirs = [(name, step, value) for name, by_step in published.items() for step, value in by_step.items()]
    decimals = decimals_for(value for _, _, value in ours)

    own, others = ([Number(value, decimals) for _, _, value in each] for each in (ours, theirs))
    if len(own) > 1:  # The paper's values share their rows with ours, so ours are not bold beside a better one.
        own = with_best_in_bold(own + others, info.lower_is_better)[: len(own)]
    cells = {(name, step): number for (name, step, _), number in zip(ours + theirs, own + others, strict=True)}

    names = [*(entry.name for entry in values), *published]
    steps = sorted({step for _, step in cells})
    kept = {best(list(protocol.candidates[entry].values()))["step"] for entry in values}
    kept |= {steps[index] for index in (0, *_spaced(len(steps), MAX_ROWS))}
    return Table(
        protocol.file_name("by checkpoint", metric),
        f"{info.label} by checkpoint; {'lower' if info.lower_is_better else 'higher'} is better{protocol.in_brackets}",
        ["step", *names],
        [[step, *(cells.get((name, step)) for name in names)] for step in steps],
        folded=True,
        excerpt=[index for index, step in enumerate(steps) if step in kept],
    )


def _difference_table(protocol: Protocol, metric: str, common_steps: Mapping[Group, list[int]], folded: bool) -> Table:
    baseline, *others = common_steps
    by_group = [list(comparison.compare(group, baseline, protocol.scores[metric], metric)) for group in others]
    # The table has the decimals of the scores, or more if a typical difference needs them for two significant digits.
    typical = statistics.median(abs(difference.mean) for differences in by_group for difference in differences)
    scores = (row[metric] for row in protocol.get_rows(metric))
    decimals = max(decimals_for(scores), decimals_for([typical], significant=2))

    rows: list[list[Cell]] = []
    excerpt = []
    for group, differences in zip(others, by_group, strict=True):
        name = group.name
        excerpt += [len(rows) + index for index in _spaced(len(differences), max(1, MAX_ROWS // len(others)))]
        for step, *values, method in differences:
            rows.append([name, step, *(None if each is None else Number(each, decimals) for each in values), method])
    omissions = [
        f"{group.name}: {omitted}"
        for group, steps in common_steps.items()
        if (omitted := describe_omitted_steps(group, steps, protocol.scores[metric]))
    ]
    return Table(
        protocol.file_name("differences", metric),
        f"{protocol.metrics[metric].label} minus that of {baseline.name}{protocol.in_brackets}",
        comparison.COLUMNS,
        rows,
        note=f"Steps that a seed lacks are omitted. {'; '.join(omissions)}." if omissions else "",
        folded=folded or len(rows) > MAX_ROWS,
        excerpt=excerpt if len(rows) > MAX_ROWS else None,
    )


def _spaced(length: int, count: int) -> list[int]:
    """Return at most `count` indices at equal distances, which always include the last one."""
    return list(range(length - 1, -1, -math.ceil(length / count)))[::-1]
