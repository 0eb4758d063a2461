"""Preparing all the data that a config needs, and opening it for training.

This is where the shards' writer is handed its encoders, and the metrics and features their images.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from icfg.datasets.arrays import ArrayFolder, Arrays
from icfg.datasets.config import DataConfig
from icfg.datasets.loader import Mirrored
from icfg.datasets.manifest import FILENAME, Dataset
from icfg.datasets.preparation.arrays import write_features, write_text_states
from icfg.datasets.preparation.inline_text_cache import InlineTextCache
from icfg.datasets.preparation.job import Preparation
from icfg.datasets.preparation.rerun import explaining_earlier_release
from icfg.datasets.sources import Item, Source
from icfg.datasets.sources.keywords import FLAG as SPLIT_FLAG
from icfg.datasets.sources.registry import FileLayout
from icfg.evaluation.extraction import LoadedExtractor, load_extractors
from icfg.evaluation.metrics import MetricContext
from icfg.evaluation.statistics import write_missing_reference
from icfg.models.clip import ClipText
from icfg.models.shard_encoder import AutoencoderAndClip
from icfg.models.text_encoder import TextEncoder, load_text_encoder
from icfg.runtime import processes
from icfg.runtime.errors import UserError, require, warn_for_all
from icfg.runtime.fingerprints import network_fingerprint
from icfg.runtime.precision import inference_precision
from icfg.runtime.sections import require_registered, stored_form
from icfg.runtime.seeding import seeded
from icfg.storage.run import Run
from icfg.training.config import Config
from icfg.training.contact_sheet import write_contact_sheet
from icfg.training.holdout import all_ranks_hold_out_from


@dataclass(frozen=True)
class TrainingData:
    """A prepared data set, with the per-image features and the mirrored images that the config asks for."""

    dataset: Dataset
    features: dict[str, Arrays]
    mirrored: Mirrored | None


def prepare(
    config: Config,
    path: Path | None,
    out: Path,
    limit: int | None = None,
    validation_only: bool = False,
    held_out_from: str | None = None,
) -> Dataset:
    """Write the shards, statistics, features and text cache that `out` lacks. Every rank must call this.

    `path` holds the source's files. It is None if `data.source` needs none. With `validation_only`, the folder gets
    no training images, and serves only for scoring. `held_out_from` names weights whose training images stay out of
    the validation split.
    """
    data, device = config.data, processes.join().device
    require_registered(data, config.evaluation, *([config.model, config.encoders] if data.text_cache else []))
    try:
        source = processes.all_ranks_run(lambda: _list_source(data, path, out, limit))
    except UserError as error:
        if validation_only and path is not None:
            hint = f"Images without captions need no preparation: pass --evaluation.reference {path} to evaluate"
            raise type(error)(f"{error}. {hint}") from None
        raise
    if validation_only:
        source = source.for_validation(limit)
    if held_out_from is not None:
        source = all_ranks_hold_out_from(source, held_out_from, config)
    preparation = Preparation(source, out, data.resolution)

    def load_networks() -> tuple[dict[str, LoadedExtractor], AutoencoderAndClip]:
        extractors = load_extractors(MetricContext(config.evaluation, config.encoders), references_only=True)
        return extractors, AutoencoderAndClip(config.encoders, device, data.resolution)

    extractors, encoder = processes.all_ranks_run(load_networks)
    text_encoder = inline_text_cache = None
    if data.text_cache and source.splits["train"]:
        text_encoder = processes.all_ranks_run(lambda: load_text_encoder(config.model.backbone_config, config.encoders))
        inline_text_cache = _create_inline_text_cache(text_encoder, encoder, config.model.text_tokens)
    with preparation.writing(encoder, config.compile, inline_text_cache) as dataset:
        excluded = dataset.manifest.skipped | dataset.manifest.dropped_copies
        train, val = (
            [item for item in source.splits[split] if item.name not in excluded] for split in ("train", "val")
        )
        for extractor in extractors.values():
            write_missing_reference(dataset, extractor, val, encoder.batch_size)
        if train:
            _write_training_arrays(dataset, config, train, encoder)
        if text_encoder is not None:
            write_text_cache(dataset, text_encoder, config.model.text_tokens)
    processes.all_ranks_wait_for_main(lambda: write_contact_sheet(train, val, data.resolution, out))
    return dataset


def _write_training_arrays(dataset: Dataset, config: Config, train: list[Item], encoder: AutoencoderAndClip) -> None:
    """Write what only training reads: the per-image features and the mirrored latents."""
    data = config.data
    for name in data.features:
        _write_feature(dataset, data, name, train, encoder.batch_size)
    if data.flip:
        folder, fingerprint = ArrayFolder.of_mirrored_moments(dataset), encoder.fingerprints["autoencoder"]
        write_features(folder, encoder.moments, fingerprint, train, encoder.device, encoder.batch_size, mirrored=True)


def _list_source(data: DataConfig, path: Path | None, out: Path, limit: int | None) -> Source:
    with explaining_earlier_release(out):
        reader = FileLayout() if data.source is None else data.entry("source")
        source = reader.open(path, data, limit)
    origin = source.report.split_origin
    require(
        data.split is None or SPLIT_FLAG in origin,
        f"{SPLIT_FLAG} is {data.split!r}, but this source has fixed splits ({origin}); remove the flag",
    )
    return source


def _write_feature(dataset: Dataset, data: DataConfig, name: str, items: list[Item], batch_size: int) -> None:
    feature, device = data.entries("features")[name], processes.join().device
    with seeded(0):  # An extractor with random weights is then the same in every process.
        extract = processes.all_ranks_run(feature.load)
    fingerprint = network_fingerprint(feature, extract)
    if isinstance(extract, nn.Module):
        extract.eval().to(device)
    for mirrored in (False, True) if data.flip else (False,):
        folder = ArrayFolder.of_feature(dataset, name, feature, mirrored)
        write_features(folder, extract, fingerprint, items, device, batch_size, mirrored)


def _create_inline_text_cache(
    text_encoder: TextEncoder, shard_encoder: AutoencoderAndClip, tokens: int
) -> InlineTextCache | None:
    """Return the text cache to write with the shards, if one pass of the text tower can give both it and r."""
    is_shard_clip = text_encoder.states_key == shard_encoder.fingerprints["clip"]
    if isinstance(text_encoder, ClipText) and is_shard_clip and shard_encoder.device.type == "cpu":
        return InlineTextCache(tokens, text_encoder.embed_with_states)
    return None


def write_text_cache(dataset: Dataset, encoder: TextEncoder, tokens: int) -> None:
    """Store the text states of the training shards that lack them. Every rank must call this."""
    device = processes.join().device
    processes.all_ranks_run(lambda: encoder.to(device))
    encode = partial(encoder.encode_captions, length=tokens, device=device)
    with inference_precision(device):
        write_text_states(ArrayFolder.of_text_states(dataset, tokens, encoder.states_key), encode)


def open_data(config: Config, run: Run) -> TrainingData:
    """Open the config's data, and check it byte for byte on every machine. Every rank must call this.

    Without `data.path`, a run that has not begun first prepares its source in its own folder.
    """
    folder = run.data_folder(config.data.path)
    if config.data.path is None:
        is_prepared = processes.all_ranks_wait_for_main(lambda: (folder / FILENAME).exists() and bool(run.steps()))
        if not is_prepared:
            prepare(config.with_own_source(), None, folder)

    def open_and_verify() -> TrainingData:
        dataset = Dataset(folder)
        dataset.require_training_images()
        _describe(dataset, config.train.steps, config.train.batch_size)
        features = open_features(dataset, config.data)
        mirrored = _open_mirrored(dataset, config.data, features) if config.data.flip else None
        if processes.join().is_local_main_process:
            dataset.verify("train", "val")
            for arrays in [*features.values(), *([mirrored.moments, *mirrored.features.values()] if mirrored else [])]:
                arrays.verify()
        return TrainingData(dataset, features, mirrored)

    return processes.all_ranks_run(open_and_verify)


def open_features(dataset: Dataset, data: DataConfig) -> dict[str, Arrays]:
    """Open the per-image features that the config names."""
    features = {}
    for name, feature in data.entries("features").items():
        arrays = ArrayFolder.of_feature(dataset, name, feature).open()
        if arrays is None:
            raise UserError(
                f"{dataset.folder} lacks the feature {name} with these settings and this code; rerun tools/prepare.py "
                f"with the same data.{name} settings, {stored_form(feature)}, which keeps the shards"
            )
        features[name] = arrays
    return features


def _open_mirrored(dataset: Dataset, data: DataConfig, features: dict[str, Arrays]) -> Mirrored:
    """Open the arrays of the mirrored images. They must come from the same networks as the unmirrored ones."""

    def opened(folder: ArrayFolder, fingerprint: str | None) -> Arrays:
        arrays = folder.open()
        if arrays is None or arrays.fingerprint != fingerprint:
            raise UserError(
                f"{dataset.folder} lacks {folder.name}; rerun tools/prepare.py with --data.flip true, which keeps "
                "the shards"
            )
        return arrays

    moments = opened(ArrayFolder.of_mirrored_moments(dataset), dataset.manifest.fingerprints["autoencoder"])
    mirrored_features = {
        name: opened(ArrayFolder.of_feature(dataset, name, feature, mirrored=True), features[name].fingerprint)
        for name, feature in data.entries("features").items()
    }
    return Mirrored(moments, mirrored_features)


def _describe(dataset: Dataset, steps: int, batch_size: int) -> None:
    manifest = dataset.manifest
    train, val = manifest.splits["train"], manifest.splits["val"]
    processes.say(
        f"{dataset.folder}: {train.images:,} training images with {train.captions:,} captions, and {val.images:,} held "
        f"out; {steps:,} steps of {batch_size:,} are {steps * batch_size / train.images:,.1f} epochs"
    )
    if manifest.limit is not None:
        warn_for_all(
            f"{dataset.folder} was prepared with --limit {manifest.limit}, so it holds only part of its source"
        )
