"""Put the report's sections in order: first the answer, then the protocols and caveats, and last the long tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from icfg.experiments.report import output, plots
from icfg.experiments.report.best import best_section, seed_section
from icfg.experiments.report.beta import beta_section
from icfg.experiments.report.blocks import Block, Cell, Heading, Table
from icfg.experiments.report.digits import even
from icfg.experiments.report.losses import loss_curves, loss_section
from icfg.experiments.report.previews import preview_section
from icfg.experiments.report.protocols import Protocol, protocol_section, read_protocols
from icfg.experiments.report.runs import Entry, Group
from icfg.experiments.report.samples import sample_section
from icfg.experiments.report.scores import checkpoint_section, difference_section, score_curves
from icfg.experiments.report.settings import (
    ABSENT,
    UNKNOWN,
    get_differing_cells,
    get_displayed_settings,
    in_brief,
    settings_section,
)

# The table of runs has a column for each of these settings in which its runs differ.
_RUN_COLUMNS = {"model.backbone": "backbone", "loss.terms": "loss", "data.path": "training data"}


def write_report(groups: Sequence[Group], out: Path) -> list[Path]:
    """Write the four files that have the stem of `out`, and the folder of plots and tables. Returns their paths.

    Nothing is written if any of the paths holds something other than an earlier report.
    """
    output.require_free(out)  # This refuses most clashes before the plots are drawn.
    return output.write_files(list(_blocks(groups)), out)


def _blocks(groups: Sequence[Group]) -> Iterator[Block]:
    entries = [entry for group in groups for entry in group.entries]
    protocols = read_protocols(groups)
    colours = plots.colours_of(groups)

    yield from sample_section(groups)
    yield from best_section(protocols, entries)
    yield from _curve_section("Curves", "step", groups, protocols, colours)
    yield from settings_section(groups)

    yield from protocol_section(protocols)
    yield from difference_section(protocols)
    yield from seed_section(protocols)
    yield from _run_section(entries)
    yield from _curve_section("Curves by device hour", "device hours", groups, protocols, colours)
    if trained := [group for group in groups if group.entries[0].log]:
        yield from loss_section([entry for entry in entries if entry.log])
        yield from beta_section(trained, colours)
    yield from preview_section(entries)
    yield from checkpoint_section(protocols)


def _curve_section(
    title: str, against: plots.Against, groups: Sequence[Group], protocols: Sequence[Protocol], colours: plots.Colours
) -> Iterator[Block]:
    galleries = [gallery for protocol in protocols for gallery in score_curves(protocol, colours, against)]
    galleries += loss_curves(groups, colours, against)
    if galleries:
        yield Heading(title, html_only=True)
        yield from galleries


def _run_section(entries: Sequence[Entry]) -> Iterator[Block]:
    hours = even([float(entry.log["device_hours"][-1]) if entry.log else None for entry in entries], significant=2)
    differing_cells = get_differing_cells(get_displayed_settings(entries))
    named_columns = {header: differing_cells[name] for name, header in _RUN_COLUMNS.items() if name in differing_cells}
    other_names = [
        name for name in differing_cells if name not in (*_RUN_COLUMNS, "policy.name", "seed", "train.steps")
    ]
    rows: list[list[Cell]] = []
    for entry, own_hours in zip(entries, hours, strict=True):
        config = entry.config
        training: list[Cell] = [None] * 4
        if entry.log:
            training = [config.policy.name, str(entry.identity.seed), entry.last_step, config.train.steps]
        row: list[Cell] = [entry.name, *training, own_hours, len(entry.scores)]
        row += [cells[entry] for cells in named_columns.values()]
        if other_names:
            texts = {name: differing_cells[name][entry] for name in other_names}
            row.append(in_brief(texts, [name for name in texts if texts[name] not in (ABSENT, UNKNOWN)]))
        rows.append(row)
    columns = ["run", "policy", "seed", "step", "of", "device hours", "scores", *named_columns]
    note = (
        "Device hours count the training steps on every GPU, or CPU process, and leave out scoring and previews. "
        "A run without a log, such as an imported one, has no training figures."
    )
    yield Heading("Progress and cost")
    yield Table("runs", "Runs", [*columns, "other differences"] if other_names else columns, rows, note)
