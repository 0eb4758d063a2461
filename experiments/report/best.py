"""The tables of the best scores: one for each protocol, with a row for each run or group of seeds."""

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from icfg.experiments.report.blocks import Block, Cell, Heading, Table
from icfg.experiments.report.digits import Number, decimals_for, even, with_best_in_bold
from icfg.experiments.report.protocols import Protocol
from icfg.experiments.report.runs import Entry, Group, describe_omitted_steps, split_by_common_steps
from icfg.storage.records import Row
from icfg.storage.scores import best, metric_info

# Of more protocols than this, the page folds those that neither compare two groups nor add a run.
MAX_OPEN = 3


def best_section(protocols: Sequence[Protocol], entries: Sequence[Entry]) -> Iterator[Block]:
    yield Heading("Best scores")
    if not protocols:
        yield "No run has a score yet. tools/evaluate.py scores checkpoints."
        return
    if len(protocols) > 1:
        yield (
            f"The runs were scored in {len(protocols)} ways. Compare numbers only within one table. "
            "The title of a later protocol names what differs from protocol 1."
        )
    shown: set[Entry] = set()
    poolings = [split_by_common_steps(protocol.groups, protocol.candidates) for protocol in protocols]
    for protocol, common_steps in zip(protocols, poolings, strict=True):
        caption = f"{protocol.title}. " if protocol.title else ""
        table = _table(protocol, common_steps, "best-scores", caption + _describe_selection(protocol))
        folded = len(protocols) > MAX_OPEN and len(common_steps) == 1 and shown.issuperset(protocol.candidates)
        shown.update(protocol.candidates)
        yield replace(table, folded=folded and not protocol.is_final_score)

    notes = ["↓ means that lower is better, and ↑ that higher is. All the scores of a run are from one checkpoint."]
    if any(len(groups) > 1 for groups in poolings):
        notes.append("Bold marks the best value, even where its lead is within the noise.")
    if any(len(group.entries) > 1 for groups in poolings for group in groups):
        notes.append(
            "Seeds give the mean ± the standard deviation of their own best checkpoints, among the steps at which all "
            "of them have a score."
        )
    if unscored := [entry.name for entry in entries if not entry.scores]:
        notes.append(f"These have no score yet: {', '.join(unscored)}.")
    yield " ".join([*notes, "The protocols and their caveats are further down."])


def seed_section(protocols: Sequence[Protocol]) -> Iterator[Block]:
    """Yield the best scores of each single run, for the protocols whose first table has a mean over seeds."""
    with_seeds = [
        protocol
        for protocol in protocols
        if len(split_by_common_steps(protocol.groups, protocol.candidates)) < len(protocol.candidates)
    ]
    if with_seeds:
        yield Heading("Best scores of each seed")
    for protocol in with_seeds:
        runs = [Group([entry]) for entry in protocol.candidates]
        caption = f"Each seed{protocol.in_brackets}. {_describe_selection(protocol)}"
        steps = split_by_common_steps(runs, protocol.candidates)
        table = _table(replace(protocol, groups=runs), steps, "best-scores-by-seed", caption)
        yield replace(table, folded=protocol is not with_seeds[0])


def _select_row(protocol: Protocol, entry: Entry, steps: Collection[int]) -> Row:
    """Return the run's best row among `steps`. A final score is never selected by its value."""
    if protocol.is_final_score:
        return protocol.candidates[entry][max(steps)]
    return best([row for step, row in protocol.candidates[entry].items() if step in steps])


def _has_deciding_rows(protocol: Protocol, entry: Entry) -> bool:
    """Return whether the run's candidates under `protocol` are the scores that decide its best checkpoint."""
    return list(protocol.candidates[entry].values()) == entry.deciding_rows


def _get_selection_labels(protocol: Protocol) -> dict[Entry, str]:
    """Return the label of the metric by which each run's row is selected."""
    labels = {}
    for entry, by_step in protocol.candidates.items():
        row = next(iter(by_step.values()))
        name = row["protocol"]["metrics"][0]
        labels[entry] = (protocol.metrics.get(name) or metric_info(row, name)).label
    return labels


def _describe_selection(protocol: Protocol) -> str:
    if protocol.is_final_score:
        return "Final score, of the last checkpoint"
    labels = " or ".join(dict.fromkeys(_get_selection_labels(protocol).values()))
    if all(_has_deciding_rows(protocol, entry) for entry in protocol.candidates):
        return f"Best checkpoint, by {labels}"
    return f"Best score under this protocol, by {labels}"


def _table(protocol: Protocol, common_steps: Mapping[Group, list[int]], content: str, caption: str) -> Table:
    groups = list(common_steps)
    steps = [
        [_select_row(protocol, entry, set(common_steps[group]))["step"] for entry in group.entries] for group in groups
    ]
    published = protocol.published("fid")
    published_steps = {name: min(by_step, key=by_step.__getitem__) for name, by_step in published.items()}
    blanks = [None] * len(published)

    # Each column is a header and its cells. The scores come first, so that a narrow screen shows them.
    columns: list[tuple[str, Sequence[Cell]]] = [("run", [*(group.name for group in groups), *published])]
    for metric, info in protocol.metrics.items():
        values = {group: _get_values(protocol, metric, group, own) for group, own in zip(groups, steps, strict=True)}
        values = {group: seeds for group, seeds in values.items() if seeds}
        decimals = decimals_for(map(statistics.fmean, values.values()))
        means = [
            Number(statistics.fmean(seeds), decimals, statistics.stdev(seeds) if len(seeds) > 1 else None)
            for seeds in values.values()
        ]
        by_group = dict(zip(values, with_best_in_bold(means, info.lower_is_better), strict=True))
        theirs = [Number(published[name][step], decimals) for name, step in published_steps.items()]
        cells = [*map(by_group.get, groups), *(theirs if metric == "fid" else blanks)]
        columns.append((f"{info.label} {'↓' if info.lower_is_better else '↑'}", cells))

    columns.append(("step", [*map(_step_cell, steps), *published_steps.values()]))
    hours = [_mean_hours(group, own) for group, own in zip(groups, steps, strict=True)]
    columns.append(("device hours", [*even(hours, significant=2), *blanks]))
    # A note is only a comment in the table's LaTeX file, so what qualifies a number goes into its row.
    remarks = ["; ".join(_list_remarks(protocol, group, common_steps[group])) for group in groups]
    if any(remarks):
        columns.append(("remark", [*remarks, *blanks]))

    notes = list(_list_selection_notes(protocol))
    if published:
        notes.append("The paper's rows are never bold, because its protocol is only inferred.")
    return Table(
        protocol.file_name(content),
        caption,
        [header for header, _ in columns],
        list(zip(*(cells for _, cells in columns), strict=True)),
        note=" ".join(notes),
        rule_above=len(groups),
    )


def _get_values(protocol: Protocol, metric: str, group: Group, steps: Sequence[int]) -> list[float]:
    """Return each seed's score at its step in `steps`. The list is empty if any seed lacks that score."""
    scores = protocol.scores[metric]
    rows = [scores.get(entry, {}).get(step) for entry, step in zip(group.entries, steps, strict=True)]
    return [float(row[metric]) for row in rows if row] if all(rows) else []


def _list_remarks(protocol: Protocol, group: Group, common_steps: Sequence[int]) -> Iterator[str]:
    """Yield what a row omits, and what makes it unlike the others."""
    if omitted := describe_omitted_steps(group, common_steps, protocol.candidates):
        yield omitted
    labels = _get_selection_labels(protocol)
    for entry in group.entries:
        prefix = f"{entry.name} " if len(group.entries) > 1 else ""
        if entry.is_unfinished:
            yield f"{prefix}unfinished at step {entry.last_step:,} of {entry.config.train.steps:,}"
        if len(set(labels.values())) > 1 and not protocol.is_final_score:
            yield f"{prefix}selected by {labels[entry]}"
    all_seeds = next(each.entries for each in protocol.groups if group.entries[0] in each.entries)
    if absent := [entry.name for entry in all_seeds if entry not in group.entries]:
        yield f"without {', '.join(absent)}: no score at these steps"


def _list_selection_notes(protocol: Protocol) -> Iterator[str]:
    """Name the best checkpoint of each run whose row is selected under another protocol than its own."""
    for entry in () if protocol.is_final_score else protocol.candidates:
        if entry.deciding_rows and not _has_deciding_rows(protocol, entry):
            step = best(entry.deciding_rows)["step"]
            yield f"The best checkpoint of {entry.name} is step {step:,}, which another protocol decides."


def _step_cell(steps: Sequence[int]) -> Cell:
    return steps[0] if len(set(steps)) == 1 else f"{min(steps):,} to {max(steps):,}"


def _mean_hours(group: Group, steps: Sequence[int]) -> float | None:
    """Return the mean of the seeds' device hours, or None if any of them is unknown."""
    hours = [entry.device_hours(step) for entry, step in zip(group.entries, steps, strict=True)]
    known = [each for each in hours if each is not None]
    return statistics.fmean(known) if len(known) == len(hours) else None
