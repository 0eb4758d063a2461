"""The table of the settings in which the groups of runs differ. It holds no local path."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from icfg.experiments.report.blocks import Block, Heading, Table
from icfg.experiments.report.runs import Entry, Group
from icfg.experiments.run_identity import find_seed_mismatch, get_relevant_settings
from icfg.runtime.nested import flattened, map_texts

# A run without a log, such as an imported one, knows only these. The rest of its config is made of defaults.
_KNOWN_WITHOUT_LOG = ("model.", "encoders.", "guidance.", "sampler.", "data.resolution", "latent_", "fingerprints.")
_MAX_IN_BRIEF = 4
ABSENT = "n/a"
UNKNOWN = "unknown"


def settings_section(groups: Sequence[Group]) -> Iterator[Block]:
    """Yield a table with a row for each setting that differs, and a column for each group."""
    if len(groups) < 2:
        return
    yield Heading("Settings that differ")
    by_run = get_displayed_settings([entry for group in groups for entry in group.entries])
    rows = []
    for name, cells in get_differing_cells(by_run).items():
        # The seeds of a group can differ in their length, and in the paths of their inputs.
        row = [", ".join(dict.fromkeys(cells[entry] for entry in _sort_by_seed(group))) for group in groups]
        if len(set(row) - {UNKNOWN}) > 1:
            rows.append([name, *row])

    notes = []
    if any(ABSENT in row[1:] for row in rows):
        notes.append(f"{ABSENT} marks a setting of a part that the run does not use.")
    if unlogged := [group.name for group in groups if not group.entries[0].log]:
        notes.append(f"These have no log, so it is not known how they were trained: {', '.join(unlogged)}.")
    notes += _explain_unpooled_groups(groups)
    if rows:
        yield Table(
            "settings", "Settings by run", ["setting", *(group.name for group in groups)], rows, " ".join(notes)
        )
    else:
        yield " ".join(["The runs differ in no known setting that decides their weights or their samples.", *notes])


def _sort_by_seed(group: Group) -> list[Entry]:
    return sorted(group.entries, key=lambda entry: entry.identity.seed)


def _explain_unpooled_groups(groups: Sequence[Group]) -> Iterator[str]:
    """Say why a group is not pooled with the others, where no setting shows the reason."""
    trained = [group for group in groups if group.entries[0].log]
    if unverified := [group.name for group in trained if not group.entries[0].identity.is_verified]:
        yield (
            "These are not pooled with any run, because no checkpoint records their training data or their "
            f"history.json is unreadable: {', '.join(unverified)}."
        )
    verified = [group for group in trained if group.entries[0].identity.is_verified]
    for index, group in enumerate(verified):
        pairs = ((entry, other) for earlier in verified[:index] for other in earlier.entries for entry in group.entries)
        for entry, other in pairs:
            has_equal_settings = entry.identity.settings == other.identity.settings
            if has_equal_settings and (reason := find_seed_mismatch(entry.identity, other.identity)):
                yield f"{entry.name} is not pooled with {other.name}: {reason}."
                break


def get_differing_cells(by_run: Mapping[Entry, Mapping[str, Any]]) -> dict[str, dict[Entry, str]]:
    """Return each run's text for each setting that has several known values."""
    differing_cells = {}
    for name in _in_order(list(by_run.values())):
        cells = {
            entry: _text(settings, name) if entry.log or name.startswith(_KNOWN_WITHOUT_LOG) else UNKNOWN
            for entry, settings in by_run.items()
        }
        if len(set(cells.values()) - {UNKNOWN}) > 1:
            differing_cells[name] = cells
    return differing_cells


def differing(columns: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the dotted names whose values are not the same in all the columns."""
    return [name for name in _in_order(columns) if len({_text(column, name) for column in columns}) > 1]


def in_brief(settings: Mapping[str, Any], names: Sequence[str]) -> str:
    """Give the values of the first few of these settings, and count the rest."""
    phrases = [f"{name} = {_text(settings, name)}" for name in names if name in settings]
    if len(phrases) > _MAX_IN_BRIEF + 1:
        phrases[_MAX_IN_BRIEF:] = [f"and {len(phrases) - _MAX_IN_BRIEF} more"]
    return ", ".join(phrases)


def _in_order(columns: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the names of all the columns, with those of one section together."""
    sections: dict[str, dict[str, None]] = {}
    for column in columns:
        for name in column:
            sections.setdefault(name.partition(".")[0], {})[name] = None
    return [name for names in sections.values() for name in names]


def _text(settings: Mapping[str, Any], name: str) -> str:
    return _spelled(settings[name]) if name in settings else ABSENT


def _spelled(value: Any) -> str:
    """Write a value as in a config file, and never rounded."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "''" if value == "" else str(value)


def get_displayed_settings(entries: Sequence[Entry]) -> dict[Entry, dict[str, Any]]:
    """Return each run's settings and identity by dotted name. Local paths are numbered, so that two still differ."""
    numbers: dict[str, dict[Any, int]] = {}

    def numbered(kind: str, identity: Any) -> str:
        seen = numbers.setdefault(kind, {})
        return f"{kind} {seen.setdefault(identity, len(seen) + 1)}"

    # Data is known by its content, since it may move. A run without a checkpoint does not record the content.
    contents = {entry: entry.trained_on.get("train") for entry in entries}
    by_path = {entry.config.data.path: content for entry, content in contents.items() if content}

    configured = {entry: flattened(get_relevant_settings(entry.config)) for entry in entries}
    recorded_names = [name for entry in entries for name in entry.identity.settings if name not in configured[entry]]
    displayed = {}
    for entry in entries:
        settings = {"seed": entry.identity.seed, **configured[entry], **entry.identity.settings}
        if entry.log:
            path = entry.config.data.path
            settings["data.path"] = numbered("data set", contents[entry] or by_path.get(path, path))
        if "data.val" in settings:
            settings["data.val"] = numbered("validation set", settings["data.val"])
        if entry.metadata is None:
            settings = dict.fromkeys(recorded_names, UNKNOWN) | settings
        settings.pop("data.train", None)  # `data.path` shows it.
        for key in ("init_from", "branch_from"):
            if getattr(entry.config, key):
                settings[key] = _describe_origin(entry, key, entries, numbered)
        displayed[entry] = map_texts(
            settings, lambda text: numbered("local path", text) if text.startswith("/") else text
        )
    return displayed


def _describe_origin(entry: Entry, key: str, entries: Sequence[Entry], numbered: Callable[[str, Any], str]) -> str:
    """Name the source of a run's initial weights, with its step or, for `init_from`, the checksum of the weights."""
    source = getattr(entry.config, key)
    if source.startswith("/"):
        run, step = _origin(entry, key)
        source = _name_of(run, entries) or numbered("outside source", run)
        source += "" if step is None else f" at step {step:,}"
    origin = entry.metadata.recipe.get(key) if entry.metadata else None
    return f"{source} (weights {origin['checksum'][:8]})" if key == "init_from" and isinstance(origin, dict) else source


def _origin(entry: Entry, key: str) -> tuple[Path, int | None]:
    """Return the run or export that a run started from, and the step of that start if it is known."""
    path = getattr(entry.config, key)
    if match := re.fullmatch(r"(?P<run>.+)/checkpoints/step-(?P<step>[0-9]{9})/?", path):
        return Path(match["run"]), int(match["step"])
    recorded = entry.metadata.recipe.get(key) if entry.metadata else None
    return Path(path), recorded.get("step") if isinstance(recorded, dict) else None


def _name_of(folder: Path, entries: Sequence[Entry]) -> str | None:
    """Return the name of the report's run that lies in this folder, or that lay there before it was moved."""
    here = [entry for entry in entries if entry.run.folder == folder.resolve()]
    moved = [entry for entry in entries if Path(entry.config.run_dir) == folder]
    return next((entry.name for entry in here or moved), None)
