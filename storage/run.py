"""Manages a run's folder: its config, logs and checkpoints, and the locks that let several jobs share it."""

import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml

from icfg.runtime.errors import DamagedError, UserError, describe, require, warn, warn_for_all
from icfg.runtime.files import Format, digest, lock, write_text
from icfg.runtime.sections import stored_form
from icfg.runtime.yaml_files import read_yaml
from icfg.storage.checkpoint import CONFIG, Checkpoint
from icfg.storage.records import Records

FORMAT = Format("icfg-run", 1)
T = TypeVar("T")


class Run:
    """Gives access to the files of one training run. The folder does not need to exist yet.

    The marker file, run.json, identifies the folder as a run. It holds the run's id and its last saved step.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "config.yaml"
        self.metrics = Records(folder / "metrics.jsonl")
        self.evaluations = Records(folder / "evaluations.jsonl")
        self.protocols = Records(folder / "protocols.jsonl")  # See `own_protocol.py`.
        self.checkpoints = folder / "checkpoints"
        self._marker = folder / "run.json"
        self._locks = folder / ".locks"

    def exists(self) -> bool:
        """Return whether the folder is a run. Raise an error if its run.json cannot be read."""
        if self._marker.is_file():
            FORMAT.read(self._marker)
        return self._marker.is_file()

    def has_run_files(self) -> bool:
        """Return whether the directory holds a run.json, valid or not, or the config and checkpoints of a run."""
        return self._marker.is_file() or (self.config.is_file() and bool(self.steps()))

    @property
    def id(self) -> str:
        return FORMAT.read(self._marker)["id"]

    def take_new_id(self) -> None:
        self._update_marker(id=uuid.uuid4().hex)

    def note_saved(self, step: int) -> None:
        """Record the newest saved step outside checkpoints/, so that the loss of that folder can be detected."""
        self._update_marker(saved=step)

    def last_saved(self) -> int | None:
        """Return the step that `note_saved` last recorded, or None."""
        return FORMAT.read(self._marker).get("saved")

    def _update_marker(self, **changes: object) -> None:
        FORMAT.write(self._marker, FORMAT.read(self._marker) | changes)

    def require_checkpoints_in_place(self) -> None:
        """Refuse a run that has lost its checkpoints. It would otherwise look like a run that has not started."""
        if not self.exists() or self.steps():
            return
        marker = FORMAT.read(self._marker)
        if "saved" in marker:
            has_saved = marker["saved"] is not None
        else:
            # Runs of version 0.1 did not record their saves, so any progress in their logs must count as saved.
            has_saved = bool(self.metrics.read() or self.evaluations.read())
        broken_link = self.checkpoints.is_symlink() and not self.checkpoints.exists()
        if not has_saved and not broken_link:
            return
        require(
            self.steps(),  # Look again, because a running trainer may just have saved its first checkpoint.
            f"{self.folder} has been trained, but {self.checkpoints} is missing or empty; mount or restore it. "
            "To begin again, choose another run_dir or delete the whole run",
        )

    def record_inode(self) -> None:
        """Record the folder's inode. A move within one file system keeps the inode, and a copy gets a new one."""
        self._update_marker(inode=self.folder.stat().st_ino)

    def may_be_a_copy(self) -> bool:
        """Return whether this folder is neither the one that was last trained nor the one that config.yaml names."""
        trained_inode = FORMAT.read(self._marker).get("inode")
        configured_folder = Path(str(self.stored_setting("run_dir")))
        if trained_inode in (None, self.folder.stat().st_ino):
            return False
        return configured_folder.resolve() != self.folder.resolve()

    def stored_setting(self, *keys: str) -> Any:
        """Return a part of config.yaml, or None if it cannot be read. Checkpoints are usable without that file."""
        try:
            value = read_yaml(self.config.read_text(encoding="utf-8-sig"))
            for key in keys:
                value = value[key]
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return value

    def stored_settings(self) -> dict[str, Any]:
        """Return all of config.yaml, or no settings if it cannot be read."""
        settings = self.stored_setting()
        return settings if isinstance(settings, dict) else {}

    def planned_steps(self) -> int | None:
        """Return the step at which an unfinished run will end, or None if the run is finished or imported."""
        planned = self.stored_setting("train", "steps")
        if not isinstance(planned, int):
            return None
        newest = max(self.steps(), default=0)
        return planned if 0 < newest < planned else None

    def warn_if_unfinished(self) -> None:
        if planned := self.planned_steps():
            newest = max(self.steps())
            warn_for_all(f"{self.folder} is unfinished: its newest checkpoint is step {newest:,} of {planned:,}")

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config, yaml.safe_dump(stored_form(config), sort_keys=False, allow_unicode=True))

    def data_folder(self, path: str | None) -> Path:
        """Return the folder that `data.path` names. A run without that setting holds its own toy data set."""
        return self.folder / "data" if path is None else Path(path)

    def checkpoint_folder(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09d}"

    def checkpoint(self, step: int) -> Checkpoint:
        """Open the checkpoint of `step`. Raise `DamagedError` if its folder holds another step."""
        checkpoint = Checkpoint(self.checkpoint_folder(step))
        if checkpoint.metadata.step != step:
            raise DamagedError(f"{checkpoint.folder} holds step {checkpoint.metadata.step}")
        return checkpoint

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint folder, oldest first. Anything else in checkpoints/ is ignored."""
        # List the folder only once, because a trainer may be pruning it.
        names = [path.name for path in self.checkpoints.glob("step-*/")]
        return sorted(int(name.removeprefix("step-")) for name in names if re.fullmatch(r"step-[0-9]{9}", name))

    def newest(self, use: Callable[[Checkpoint], T]) -> T:
        """Call `use` on the newest checkpoint and return the result. If that checkpoint is damaged, try the next one.

        This is safe while a trainer saves and prunes checkpoints.
        """
        errors: list[str] = []
        tried: set[int] = set()
        while untried := set(self.steps()) - tried:
            step = max(untried)
            tried.add(step)
            try:
                result = use(self.checkpoint(step))
            except (DamagedError, FileNotFoundError) as error:
                # If the folder is gone, it was not damaged. The trainer pruned it after saving a newer checkpoint.
                if self.checkpoint_folder(step).exists():
                    errors.append(describe(error))
                continue
            if errors:
                warn(f"{'; '.join(errors)}; using {self.checkpoint_folder(step)} instead")
            return result
        raise UserError("; ".join([f"{self.folder} has no whole checkpoint", *errors[:3]]))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the lock that makes this process the run's only trainer. Create the run if it is new."""
        if not self.exists():
            for path in (self.config, self.metrics.path, self.evaluations.path, self.checkpoints):
                require(not path.exists(), f"{self.folder} is not a run but holds {path.name}; choose another folder")
        for _ in range(10):  # Retry, because is_live() in another job holds the lock for an instant.
            with self.claim("trainer") as acquired:
                if acquired:
                    if not self.exists():
                        FORMAT.write(self._marker, {"id": uuid.uuid4().hex, "saved": None})
                    yield
                    return
            time.sleep(0.1)
        raise UserError(f"another trainer is running in {self.folder}; stop it, or choose another run_dir")

    def is_live(self) -> bool:
        """Return whether a trainer is running in this folder."""
        if not (self._locks / "trainer").exists():
            return False
        with lock(self._locks / "trainer", shared=True, wait=False) as acquired:
            return not acquired

    def watching(self) -> AbstractContextManager[bool]:
        """Hold the lock that tells the trainer that a watcher is running.

        The trainer then knows that every permanent checkpoint is waiting for a score, and not only those that it scores
        itself.
        """
        self.is_watched()  # This creates the lock file, which a shared lock needs.
        return lock(self._locks / "watchers", shared=True)

    def is_watched(self) -> bool:
        """Return whether any job is inside `watching`."""
        with self.claim("watchers") as acquired:
            return not acquired

    def scoring(self, step: int, protocol: dict[str, Any]) -> AbstractContextManager[bool]:
        """Try to lock the score of `step` under `protocol`. Yield whether this job is the only one that computes it."""
        return self.claim(f"step-{step}-{digest(protocol)}")

    def lock_ema_sources(self) -> AbstractContextManager[bool]:
        """Hold the lock that serializes pruning with the selection of a post-hoc EMA's source checkpoints."""
        self._locks.mkdir(parents=True, exist_ok=True)
        return lock(self._locks / "ema-sources")

    def claim(self, name: str) -> AbstractContextManager[bool]:
        """Try to take the run's lock called `name`, without waiting. Yield False if another job holds it."""
        self._locks.mkdir(parents=True, exist_ok=True)
        return lock(self._locks / name, wait=False)

    def rewind(self, step: int) -> None:
        """Make `step` the end of the run. Set aside later log rows, and later checkpoints, which are damaged."""
        for leftover in self.checkpoints.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for saved_step in self.steps():
            if saved_step > step:
                folder = self.checkpoint_folder(saved_step)
                folder.rename(folder.with_name(f"damaged-{folder.name}-{time.time_ns()}"))
        self.metrics.rewind(step)
        self.evaluations.rewind(step)
        if step:
            self.note_saved(step)

    def remove(self, step: int, scores: bytes) -> None:
        """Delete the checkpoint of `step`. `scores` is the content of evaluations.jsonl when it was chosen.

        Skips the deletion if a reader holds the checkpoint, or if a new score has arrived since it was chosen.
        """
        folder = self.checkpoint_folder(step)
        trash = folder.with_name(f".{folder.name}.trash")
        with lock(folder / CONFIG, wait=False) as acquired:
            if not acquired or self.evaluations.read_bytes() != scores:
                return
            folder.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)
