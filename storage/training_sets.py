"""The record of the training sets of some weights, as checkpoints and exports store it. This needs no NumPy."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from icfg.runtime.files import digest, write_bytes, writing_to


@dataclass(frozen=True)
class TrainingSet:
    """The training split of one prepared dataset. `storage/lineage.py` lists those of a checkpoint."""

    content: str | None = None  # `Summary.content` of the split. None if release 0.7 or earlier did not record it.
    validation_content: str | None = None  # `Summary.content` of the validation split that was prepared with it.
    disjoint_from: tuple[str, ...] = ()  # The digests of other validation splits that have passed the overlap check.
    data_path: str | None = None  # The last known location of the prepared dataset. Exports omit it.
    # An .npz file with the signatures of both splits: its path once a checkpoint is open, and its bytes for writing.
    signature_file: Path | bytes | None = field(default=None, compare=False, repr=False)

    @property
    def key(self) -> str:
        return digest([self.content, self.validation_content])

    @property
    def signature_filename(self) -> str:
        return f"training-set-{self.key}.npz"


def parse_training_sets(records: Iterable[dict[str, Any]], checkpoint_directory: Path) -> tuple[TrainingSet, ...]:
    """Invert `write_training_sets`. The signature files are not opened, and may be missing."""
    training_sets = []
    for record in records:
        contents = record["content"], record["validation_content"]
        path = checkpoint_directory / TrainingSet(*contents).signature_filename
        training_sets.append(TrainingSet(*contents, tuple(record["disjoint_from"]), record["data_path"], path))
    return tuple(training_sets)


def write_training_sets(training_sets: Iterable[TrainingSet], checkpoint_directory: Path) -> list[dict[str, Any]]:
    """Write the signature files that are in memory, and return the records for config.json."""
    records = []
    for training_set in training_sets:
        record = dict(vars(training_set))
        if isinstance(content := record.pop("signature_file"), bytes):
            _link_or_write(checkpoint_directory / training_set.signature_filename, content)
        records.append(record)
    return records


def _link_or_write(path: Path, content: bytes) -> None:
    """Hard-link the identical file of the run's newest checkpoint, so that a run stores its signatures once."""
    sibling = max(path.parent.parent.glob(f"step-*/{path.name}"), default=None)
    try:
        if sibling and sibling.read_bytes() == content:
            with writing_to(path):
                path.hardlink_to(sibling)
            return
    except OSError:  # The sibling was pruned meanwhile, or the file system has no hard links.
        pass
    write_bytes(path, content)
