"""A checkpoint: a folder of safetensors files, and a config.json with their checksums and all that sampling needs."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from icfg.models.local_names import resolve_local_name
from icfg.runtime.errors import DamagedError, UserError, require, warn_for_all
from icfg.runtime.files import checksum, lock, naming_write_errors, sync, verify, write_text, writing_to
from icfg.runtime.sections import stored_form, updated
from icfg.storage.metadata import FORMAT, CheckpointMetadata
from icfg.storage.training_sets import parse_training_sets, write_training_sets

if TYPE_CHECKING:  # Runs and checkpoints are found and described without torch.
    from torch import Tensor

CONFIG = "config.json"
Tensors = dict[str, "Tensor"]


class Checkpoint:
    """A checkpoint's folder. Making one reads its metadata, and none of its tensors."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / CONFIG).is_file():
            raise DamagedError(f"{folder} has no {CONFIG}")
        content = FORMAT.read(folder / CONFIG)
        try:
            self.checksums: dict[str, str] = {name: content["checksums"][name] for name in content["checksums"]}
            # A key that the file lacks was added by a later release, and takes its default.
            stored = {key: content[key] for key in content.keys() & CheckpointMetadata.__dataclass_fields__.keys()}
            if stored.get("training_sets") is not None:
                stored["training_sets"] = parse_training_sets(stored["training_sets"], folder)
            self.metadata = updated(CheckpointMetadata(), stored).renamed(resolve_local_name)
        except (KeyError, TypeError, AttributeError):
            raise DamagedError(f"{folder / CONFIG} is damaged") from None
        except UserError as error:  # Its digest is right, so nothing may set it aside as damaged.
            raise UserError(f"{folder} was written by another version or fork of icfg: here, {error}") from None

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def verify(self) -> "Checkpoint":
        """Check every byte. Once the optimizer's file is deleted to save space, one set of weights is enough."""
        names = list(self.checksums)
        if not self.is_resumable():
            names = [name for name in names if self.path(name).exists()] or names
        for name in names:
            verify(self.path(name), self.checksums[name])
        return self

    def is_resumable(self) -> bool:
        return "optimizer" in self.checksums and self.path("optimizer").exists()

    def warn_of_early_ema(self, which: str) -> None:
        """Warn if `which` asks for an EMA that has not yet left its initial value behind."""
        if share := self.metadata.early_ema_share(which):
            warn_for_all(
                f"the EMA of {self.folder} is still {share:.0%} its initial value, so its images and scores say little "
                "about the training; take the weights `model`, or a later step"
            )

    def reading(self) -> AbstractContextManager[bool]:
        """Keep the checkpoint from being pruned while the block runs."""
        return lock(self.folder / CONFIG, shared=True)

    def load(self, name: str) -> Tensors:
        """Load the tensors of one file, such as "ema" or "optimizer", and check them against their checksum."""
        import safetensors.torch

        require(name in self.checksums, f"{self.folder} holds no {name} weights, only {', '.join(self.checksums)}")
        try:
            with self.reading():
                data = self.path(name).read_bytes()
        except FileNotFoundError:
            raise DamagedError(f"{self.path(name)} is missing") from None
        if hashlib.sha256(data).hexdigest() != self.checksums[name]:
            raise DamagedError(f"{self.path(name)} is damaged: its checksum differs from the recorded one")
        return safetensors.torch.load(data)


def write_checkpoint(folder: Path, metadata: CheckpointMetadata, tensors: dict[str, Tensors], card: str = "") -> None:
    """Write a checkpoint atomically: `folder` appears whole or not at all. `card` is the text of a README."""
    import safetensors.torch

    partial = folder.with_name(f".{folder.name}.partial")

    def write(name: str) -> str:
        require(all(tensor.isfinite().all() for tensor in tensors[name].values()), f"the {name} tensors are not finite")
        path = partial / f"{name}.safetensors"
        try:
            safetensors.torch.save_file(tensors[name], path)
        except SafetensorError as error:  # safetensors reports I/O errors as its own type, without the path.
            raise UserError(f"{folder / path.name}: {error}") from error
        path.chmod(partial.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask.
        with naming_write_errors(folder / path.name):
            sync(path)
        return checksum(path)

    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        with ThreadPoolExecutor() as pool:
            checksums = dict(zip(tensors, pool.map(write, tensors), strict=True))
        if card:
            write_text(partial / "README.md", card)
        content = {**stored_form(metadata), "checksums": checksums}
        if metadata.training_sets:
            content["training_sets"] = write_training_sets(metadata.training_sets, partial)
        FORMAT.write(partial / CONFIG, content)
        with writing_to(folder):
            partial.rename(folder)
            sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
