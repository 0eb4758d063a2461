"""Loading one set of weights from whatever the user names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from icfg.models import stable_diffusion
from icfg.models.autoencoder import vae_fingerprint
from icfg.models.stable_diffusion_config import PUBLISHED_DEFAULT_V, StableDiffusionConfig
from icfg.runtime import processes
from icfg.runtime.sections import updated
from icfg.storage.checkpoint import Checkpoint, Tensors
from icfg.storage.guidance_migration import read_stated_v
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.posthoc_ema import posthoc_average, resolve_sources
from icfg.storage.run import Run
from icfg.storage.search import Found, find_weights
from icfg.storage.weight_names import posthoc_width


class Published(NamedTuple):
    """A diffusers pipeline as it was published. It stands in for a checkpoint whose adapter is empty."""

    folder: Path
    metadata: CheckpointMetadata


class Loaded(NamedTuple):
    """One set of weights, with the checkpoint that they came from."""

    checkpoint: Checkpoint | Published
    which: str  # "ema", "model", "ema-WIDTH" or "published"
    tensors: Tensors

    @property
    def checksum(self) -> str:
        """A hash that tells these weights from any others, wherever they are stored."""
        if isinstance(self.checkpoint, Published):
            return self.checkpoint.metadata.fingerprints["clip"]  # This fingerprint covers the U-Net too.
        return weights_checksum(self.checkpoint, self.which)

    def describe_decoder(self, metadata: CheckpointMetadata) -> dict[str, str]:
        """Return `{"decoder": FINGERPRINT}` if a pipeline's `metadata` has another decoder than these weights."""
        fingerprint = metadata.fingerprints["autoencoder"]
        return {} if fingerprint == self.checkpoint.metadata.fingerprints["autoencoder"] else {"decoder": fingerprint}

    def warn_of_early_ema(self) -> "Loaded":
        if isinstance(self.checkpoint, Checkpoint):
            self.checkpoint.warn_of_early_ema(self.which)
        return self


def read_weights(checkpoint: Checkpoint, which: str) -> Tensors:
    """Load the weights "ema" or "model", or put together "ema-WIDTH"."""
    width = posthoc_width(which)
    return checkpoint.load(which) if width is None else posthoc_average(checkpoint, width)


def weights_checksum(checkpoint: Checkpoint, which: str) -> str:
    width = posthoc_width(which)
    if width is None:
        return checkpoint.checksums[which]
    return resolve_sources(checkpoint, width).checksum


def _load_published(name: str) -> Loaded:
    """Describe a diffusers pipeline as a checkpoint, with the paper's guidance and solver."""
    model = {"stable_diffusion": name}
    implied = StableDiffusionConfig(name).implied_settings()
    settings = {
        "model": model | implied["model"],
        "encoders": implied["encoders"],
        "resolution": implied["data"]["resolution"],
        "fingerprints": {
            "autoencoder": vae_fingerprint(implied["encoders"]["autoencoder"]),
            "clip": stable_diffusion.fingerprint_of(name),
        },
        "guidance": {"w": 2.0, "v": None, "m": 1.1},
        "default_v": PUBLISHED_DEFAULT_V,
        "sampler": {"solver": "pndm", "steps": 50},
    }
    return Loaded(Published(Path(name), updated(CheckpointMetadata(), settings)), "published", {})


def load_weights(name: str | Path, which: str | None = None, held: ExitStack | None = None) -> Loaded:
    """Read a run's newest whole checkpoint, a checkpoint or a file of one, an export or Stable Diffusion.

    The last two may be hub names. The checkpoint is not pruned until `held` closes.
    `which` is "ema", "model" or "ema-WIDTH"; by default, the EMA as soon as it has left its initial value behind.
    """
    place, which = find_weights(name, which)

    def read(checkpoint: Checkpoint) -> Loaded:
        if held is not None:
            held.enter_context(checkpoint.reading())
        metadata = checkpoint.metadata
        if metadata.guidance.v is None and (run := Found(checkpoint, None).run()):
            # The migration of format version 2 cannot tell a stated v from an equal default. The history can.
            guidance = replace(metadata.guidance, v=read_stated_v(run, metadata.step))
            checkpoint.metadata = replace(metadata, guidance=guidance)
        chosen = which or checkpoint.metadata.preferred
        return Loaded(checkpoint, chosen, read_weights(checkpoint, chosen))

    if isinstance(place, Run):
        return place.newest(read)
    return read(place) if isinstance(place, Checkpoint) else _load_published(place)


def load_metadata(name: str | Path) -> CheckpointMetadata:
    """Read the metadata of the weights that `name` refers to, without their tensors."""
    location = find_weights(name).place
    if isinstance(location, Run):
        return location.newest(lambda checkpoint: checkpoint.metadata)
    return location.metadata if isinstance(location, Checkpoint) else _load_published(location).checkpoint.metadata


@contextmanager
def all_ranks_load_weights(name: str | Path, which: str | None = None) -> Iterator[Loaded]:
    """Load the same weights in every process, and keep their checkpoint from being pruned within the block.

    In a run that is training, processes that look by themselves can find different checkpoints to be the newest.
    """
    with ExitStack() as held:
        own = processes.all_ranks_run(lambda: load_weights(name, which, held))
        main = processes.all_ranks_wait_for_main(lambda: own.checkpoint)
        agrees = own.checkpoint.metadata.step == main.metadata.step
        yield processes.all_ranks_run(lambda: own if agrees else load_weights(main.folder, which))
