"""Lists the training sets of some weights and of all their ancestors, and loads the signatures of their images."""

import io
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from icfg.datasets.manifest import Dataset
from icfg.datasets.signatures import is_redacted, redact_signatures
from icfg.models.hub import locate
from icfg.runtime.errors import UserError, warn_for_all
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.locate import Published
from icfg.storage.run import Run
from icfg.storage.search import Found, find_weights
from icfg.storage.training_sets import TrainingSet

Lineage = tuple[TrainingSet, ...]  # The oldest training set comes first.
SPLITS = ("train", "val")


def read_lineage(checkpoint: Checkpoint | Published, name: str | None = None) -> Lineage:
    """Return the training sets of a checkpoint or an export. If its `name` is a hub name, fetch their signatures.

    Official U-ViT weights and Stable Diffusion have none, because icfg did not train them.
    """
    if isinstance(checkpoint, Published):
        return ()
    lineage = _read_or_infer_lineage(checkpoint, visited=frozenset())
    if name is None or Path(name).expanduser().exists():
        return lineage
    return tuple(_download_signatures(training_set, name) for training_set in lineage)


def add_dataset(lineage: Lineage, dataset: Dataset) -> Lineage:
    """Append the training split of `dataset`, or update its location if `lineage` has it."""
    splits = dataset.manifest.splits
    return _add_training_set(lineage, splits["train"].content, splits["val"].content, dataset.folder)


def find_dataset(training_set: TrainingSet, other_paths: Sequence[str] = ()) -> Dataset | None:
    """Return the prepared dataset of `training_set`, if it is at one of `other_paths` or at its recorded path."""
    for path in filter(None, [*other_paths, training_set.data_path]):
        with suppress(UserError, OSError):  # The dataset was moved or deleted.
            dataset = Dataset(Path(path))
            if dataset.manifest.splits["train"].content == training_set.content:
                return dataset
    return None


def load_signatures(training_set: TrainingSet, other_paths: Sequence[str] = ()) -> dict[str, np.ndarray] | None:
    """Return the signatures by split, or None if there are none.

    The dataset is read only if the stored file is missing, corrupt or redacted.
    """
    stored = _read_signature_file(training_set.signature_file)
    if stored and not is_redacted(stored["train"]):
        return stored
    dataset = find_dataset(training_set, other_paths)
    loaded = {split: dataset.load_signatures(split) for split in SPLITS} if dataset else {}
    return {split: array for split, array in loaded.items() if array is not None} or stored


def embed_signatures(lineage: Iterable[TrainingSet], other_paths: Sequence[str] = ()) -> Lineage:
    """Read the signatures into memory, so that `write_checkpoint` stores them whatever happens to their source."""

    def serialize_signatures(training_set: TrainingSet) -> bytes | None:
        if (signatures := load_signatures(training_set, other_paths)) is None:
            return None
        np.savez(buffer := io.BytesIO(), train=signatures["train"], val=signatures["val"])
        return buffer.getvalue()

    return tuple(replace(each, signature_file=serialize_signatures(each)) for each in lineage)


def redact_lineage(lineage: Lineage) -> Lineage:
    """Remove the local paths and the thumbnails, for an export that may be published."""

    def serialize_checksums(training_set: TrainingSet) -> bytes | None:
        if (signatures := _read_signature_file(training_set.signature_file)) is None:
            return None
        train, val = (redact_signatures(signatures[split]) for split in SPLITS)
        np.savez_compressed(buffer := io.BytesIO(), train=train, val=val)
        return buffer.getvalue()

    return tuple(replace(each, data_path=None, signature_file=serialize_checksums(each)) for each in lineage)


def _read_signature_file(source: Path | bytes | None) -> dict[str, np.ndarray] | None:
    if source is None:
        return None
    try:
        with np.load(io.BytesIO(source if isinstance(source, bytes) else source.read_bytes())) as archive:
            return {split: archive[split] for split in SPLITS}
    except FileNotFoundError:
        return None
    # zipfile checks the CRC.
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, NotImplementedError):
        warn_for_all(f"{source!s} is corrupt, so its image signatures are not used")
        return None


def _add_training_set(lineage: Lineage, content: str, validation_content: str, data_directory: Path | None) -> Lineage:
    by_key = {training_set.key: training_set for training_set in lineage}
    added = TrainingSet(content, validation_content)
    added = by_key.get(added.key, added)
    if data_directory is not None:
        added = replace(added, data_path=str(data_directory.absolute()))
    return tuple((by_key | {added.key: added}).values())


def _download_signatures(training_set: TrainingSet, repository: str) -> TrainingSet:
    try:
        return replace(training_set, signature_file=locate(repository, training_set.signature_filename))
    except UserError:  # The repository has no such file. The overlap check says so if it needs the signatures.
        return training_set


def _read_or_infer_lineage(checkpoint: Checkpoint, visited: frozenset[Path]) -> Lineage:
    """Releases up to 0.7 stored no lineage, so infer it from the recipe and from the parent that config.yaml names."""
    metadata, run = checkpoint.metadata, Found(checkpoint, None).run()
    contents, lineage = metadata.recipe.get("data"), metadata.training_sets
    if contents is None:  # Exported and imported weights have no recipe. Those of other projects have step 0.
        return lineage if lineage is not None else (TrainingSet(),) * (metadata.step > 0)
    if lineage is None:
        lineage = ()
        for setting in ("init_from", "branch_from"):
            if not (origin := metadata.recipe.get(setting)):
                continue
            visited |= {checkpoint.folder.resolve()}
            parent = _find_parent(run.stored_setting(setting), origin) if run else None
            if parent is not None and parent.folder.resolve() not in visited:
                lineage = _read_or_infer_lineage(parent, visited)
            else:
                lineage = (TrainingSet(),)
            # A run that has begun keeps resuming and scoring on its own data, although an ancestor's data is unknown.
            lineage = tuple(
                each if each.content else replace(each, disjoint_from=(contents["val"],)) for each in lineage
            )
    data_directory = run.data_folder(run.stored_setting("data", "path")) if run else None
    return _add_training_set(lineage, contents["train"], contents["val"], data_directory)


def _find_parent(name: str | None, origin: dict[str, Any] | str) -> Checkpoint | None:
    """Return a checkpoint of the weights at `name`, if they are still those that the recipe's `origin` identifies."""
    if name is None or not Path(name).exists() or isinstance(origin, str):  # Release 0.1 stored only a file name.
        return None
    with suppress(UserError, OSError):
        location = find_weights(name).place
        if isinstance(location, Run):
            if location.id == origin["run"]:
                return location.newest(lambda checkpoint: checkpoint)
            candidates = [location.checkpoint(step) for step in location.steps()]
        else:
            candidates = [location] if isinstance(location, Checkpoint) else []
        return next((each for each in candidates if origin["checksum"] in each.checksums.values()), None)
    return None
