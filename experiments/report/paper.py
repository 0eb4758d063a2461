"""The paper's Table 4, and when a score may stand beside it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from icfg.datasets.manifest import Dataset
from icfg.diffusion import Guidance
from icfg.experiments.report.runs import Entry
from icfg.experiments.run_identity import get_relevant_settings
from icfg.runtime.errors import UserError
from icfg.runtime.nested import differences, map_texts, merged
from icfg.runtime.sections import stored_form
from icfg.training.config import Config
from icfg.training.config_files import load_config

_FIDS = {
    "paper: CFG": "34.23 13.64 11.26 10.38 9.78 8.98 8.98 8.76 8.58 8.52 8.37 8.37 8.27 8.32 8.39 8.10",
    "paper: ICFG": "24.69 13.51 11.00 10.13 9.69 9.09 8.82 8.68 8.54 8.41 8.35 8.21 8.29 8.15 8.10 7.92",
}
TABLE_4 = {name: {50_000 * n: float(fid) for n, fid in enumerate(row.split(), 1)} for name, row in _FIDS.items()}
TRAINING_IMAGE_COUNT = 82_783  # COCO's train2014.


def departures(protocol: dict[str, Any], entries: Iterable[Entry]) -> list[str]:
    """Say how a protocol that has FID, and the runs scored by it, differ from what docs/method.md infers of Table 4."""
    guidance = stored_form(Guidance(w=1))
    paper = {
        "samples": 10_000,
        "weights": "ema",
        "guidance": guidance,
        "sampler": {"solver": "uvit", "steps": 50},
        "references": {"inception": {"extractor": "inception-legacy_pytorch", "resolution": 256, "count": 40_504}},
    }
    if found := differences(without_paths(merged(protocol, paper)), without_paths(protocol)):
        return found
    official = _training(load_config("coco256_icfg", for_training=False))
    for entry in entries:
        changes = ["it was not trained here"]
        if entry.log:
            changes = [*differences(official, _training(entry.config)), *_list_data_departures(entry, protocol)]
        if entry.metadata and protocol["encoders"]["autoencoder"] != entry.metadata.fingerprints["autoencoder"]:
            changes.append("it was scored with an exchanged decoder")
        found += [f"{entry.name}, {change}" for change in changes]
    return found


def _training(config: Config) -> dict[str, Any]:
    """Return the recipe, without what the table itself varies and what the protocol settles."""
    free = {"policy": {"name": None}, "train": {"steps": None, "precision": None}}
    settings = without_paths(merged(get_relevant_settings(config), free))
    return settings | {"data": {"flip": config.data.flip}, "guidance": None, "sampler": None}


def _list_data_departures(entry: Entry, protocol: dict[str, Any]) -> Iterator[str]:
    """Compare the run's data with COCO 2014, as far as its checkpoint or its prepared data records it."""
    if entry.trained_on.get("val", protocol["prompts"]) != protocol["prompts"]:
        yield "it was scored on another dataset than it was trained on"
    image_count = _count_training_images(entry)
    # Preparation skips the few images that cannot be decoded.
    if image_count is not None and not math.isclose(image_count, TRAINING_IMAGE_COUNT, rel_tol=1e-3):
        yield f"training images: {TRAINING_IMAGE_COUNT:,} → {image_count:,}"


def _count_training_images(entry: Entry) -> int | None:
    """Return the size of the run's training split, or None if neither its data nor its signatures are available."""
    content = entry.trained_on.get("train")
    with suppress(UserError, OSError):  # The dataset was moved or deleted.
        split = Dataset(entry.run.data_folder(entry.config.data.path)).manifest.splits["train"]
        if split.content == content:
            return split.images
    for training_set in (entry.metadata and entry.metadata.training_sets) or ():
        from icfg.storage.lineage import load_signatures  # It imports torch.

        if training_set.content == content and (signatures := load_signatures(training_set)):
            return len(signatures["train"])
    return None


def without_paths(value: Any) -> Any:
    """Hide local paths. A report is passed on, and an absolute path often holds the user's name."""
    return map_texts(value, lambda text: "a local folder" if text.startswith("/") else text)
