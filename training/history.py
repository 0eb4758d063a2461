"""The settings that a run has had, in its history.json. A rerun is compared with them, and pruning respects them."""

from icfg.runtime.errors import DamagedError
from icfg.runtime.nested import Settings, merged
from icfg.runtime.sections import stored_form
from icfg.storage.guidance_migration import migrate_guidance
from icfg.storage.history_file import HistoryEntry, get_history_path, read_history, write_history
from icfg.storage.run import Run
from icfg.training.config_files import default_settings, merged_configs, parse_settings, read_settings


class History:
    """One entry for each start that changed something: its step, its settings, and those of them that flags gave."""

    def __init__(self, run: Run) -> None:
        self._run, self._path = run, get_history_path(run)
        self._entries: list[HistoryEntry] = []
        if self._path.exists():
            try:
                self._entries = read_history(run)
            except DamagedError as error:
                raise DamagedError(f"{error}; restore it, or delete it to go by {run.config.name} alone") from None
        elif run.config.exists():  # A run of version 0.1 has only this.
            settings = parse_settings(read_settings(run.config.read_text(encoding="utf-8-sig"), run.config), run.config)
            self._entries = [{"step": 0, "settings": settings, "flags": {}}]

    def latest(self) -> Settings | None:
        """Return the settings of the run's last start, if there was one."""
        return _completed(migrate_guidance(self._entries[-1]["settings"], self._run)) if self._entries else None

    def inferred(self) -> Settings | None:
        """Return the latest settings if only config.yaml records them. The user may have edited that file."""
        return None if self._path.exists() else self.latest()

    def infer_that_all_were_kept(self) -> None:
        """Record that the run has kept all its checkpoints so far, whatever config.yaml now says."""
        entry = self._entries[-1]
        entry["settings"] = merged(entry["settings"], {"train": {"keep": None}})

    def earlier(self) -> list[tuple[int, Settings]]:
        """Return the settings before the latest, each with the last step under them. Later flags overrule them."""
        found = []
        for index, entry in enumerate(self._entries[:-1]):
            later = self._entries[index + 1 :]
            found.append((later[0]["step"], _completed(entry["settings"], *(start["flags"] for start in later))))
        return found

    def record(self, step: int, settings: Settings, flags: Settings) -> None:
        """Add a start after `step`, unless it repeats the last one."""
        entry = {"settings": settings, "flags": stored_form(flags)}
        last = self._entries[-1] if self._path.exists() else {}
        if any(last.get(key) != value for key, value in entry.items()):
            self._entries.append({"step": step, **entry})
            write_history(self._run, self._entries)


def _completed(*layers: Settings) -> Settings:
    """Merge the layers over the defaults, because a setting that an entry predates had its default."""
    return merged_configs(default_settings(), *map(stored_form, layers))
