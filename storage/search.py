"""Finding the weights that a user names. Nothing here imports torch, so a mistyped name is refused at once."""

import json
from pathlib import Path
from typing import NamedTuple

from icfg.models.file_kinds import TEXT_TO_IMAGE_UVIT, kind_of
from icfg.models.hub import locate
from icfg.models.stable_diffusion_config import PIPELINE_INDEX
from icfg.runtime.errors import UserError, require
from icfg.runtime.paths import expand_input
from icfg.storage.checkpoint import CONFIG, Checkpoint
from icfg.storage.run import Run
from icfg.storage.weight_names import posthoc_width

_NOT_WEIGHTS = "is not a run, a checkpoint, an export or Stable Diffusion"


class Found(NamedTuple):
    """The place of some weights, and their name if the user has chosen some."""

    place: Run | Checkpoint | str  # A string is Stable Diffusion's folder or hub name.
    which: str | None

    def run(self) -> Run | None:
        """Return the run that the weights belong to, if any."""
        if not isinstance(self.place, Checkpoint):
            return self.place if isinstance(self.place, Run) else None
        parent = self.place.folder.absolute().parent
        run = Run(parent.parent)
        return run if parent == run.checkpoints and run.exists() else None


def check_weights(name: str | Path, which: str | None = None) -> None:
    """Refuse a wrong name, and warn of an unfinished run. Commands call this before they import torch."""
    if run := find_weights(name, which).run():
        run.warn_if_unfinished()


def find_weights(name: str | Path, which: str | None = None) -> Found:
    """Find a run, a checkpoint or a file of one, an export or Stable Diffusion. The last two may be hub names."""
    is_stored = which is None or posthoc_width(which) is None
    path = name.expanduser() if isinstance(name, Path) else expand_input(name, "the checkpoint")
    if path.is_file():
        if is_foreign_file(path):
            unknown = "not an icfg checkpoint; if it holds a U-ViT, make a run of it with tools/convert.py import"
            raise UserError(f"{path} is {kind_of(path) or unknown}")
        require(path.stem in ("ema", "model"), f"{path} is a part of a checkpoint or an export; give its folder")
        path, which = path.parent, which or path.stem
    if (run := Run(path)).exists():
        run.require_checkpoints_in_place()
        require(run.steps(), f"{path} has no checkpoint yet")
        return Found(run, which)
    if (path / PIPELINE_INDEX).is_file():
        return Found(str(path.absolute()), which)
    if path.is_dir():
        _require_own_folder(path, str(path))
        return Found(Checkpoint(path), which)
    require(len(path.parts) == 2 and not path.is_absolute(), f"{name} does not exist")
    owner = path.parent
    require(not owner.exists(), f"{name} does not exist, and beside the folder {owner} it is not taken for a hub name")
    marker = locate(str(name), PIPELINE_INDEX, CONFIG)
    if marker.name == PIPELINE_INDEX:
        return Found(str(name), which)
    _require_own_folder(marker.parent, str(name))
    if is_stored:
        locate(str(name), f"{which or Checkpoint(marker.parent).metadata.preferred}.safetensors")
    return Found(Checkpoint(locate(str(name), CONFIG).parent), which)


def is_foreign_file(path: Path) -> bool:
    """Tell whether `path` is a file, other than the tensors of one of icfg's checkpoints or exports."""
    is_own = path.suffix == ".safetensors" and _has_own_config(path.parent)
    return path.is_file() and not is_own


def _has_own_config(folder: Path) -> bool:
    """Tell icfg's config.json from that of another library. A damaged one counts as icfg's, and is refused later."""
    if not (folder / CONFIG).is_file():
        return False
    try:
        return bool(json.loads((folder / CONFIG).read_bytes()).keys() & {"format", "checksums"})
    except (ValueError, AttributeError):
        return True


def _require_own_folder(folder: Path, name: str) -> None:
    """Refuse a folder that is no checkpoint or export, and say what it holds."""
    if _has_own_config(folder):
        return
    files = [path for path in folder.iterdir() if path.suffix in (".safetensors", ".pth", ".pt", ".ckpt", ".bin")]
    for path in sorted(filter(Path.is_file, files), key=lambda path: ("ema" not in path.name, path.name)):
        kind = kind_of(path)
        require(
            kind != TEXT_TO_IMAGE_UVIT,
            f"{name} is a folder; to import the U-ViT in it, give the file {path} to tools/convert.py",
        )
        require(kind is None, f"{name} {_NOT_WEIGHTS}. Its file {path.name} is {kind}")
    is_part = (folder / CONFIG).is_file()
    reason = f": its {CONFIG} is another library's, as for a VAE or another part of a pipeline" if is_part else ""
    raise UserError(f"{name} {_NOT_WEIGHTS}{reason}")


def earlier_checkpoint(checkpoint: Checkpoint | None, step: int) -> Checkpoint:
    """Return the checkpoint that `guidance.earlier_step` names, from the run that `checkpoint` lies in."""
    run = Found(checkpoint, None).run() if checkpoint else None
    if checkpoint is None or run is None:
        raise UserError("guidance.earlier_step needs weights that lie in a run, beside its earlier checkpoints")
    steps = [each for each in run.steps() if each < checkpoint.metadata.step]
    require(
        step in steps,
        f"guidance.earlier_step is {step}, but the checkpoints of {run.folder} before step "
        f"{checkpoint.metadata.step} are: {', '.join(map(str, steps)) or 'none'}",
    )
    return run.checkpoint(step)
