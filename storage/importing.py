"""Making a run of weights that were trained elsewhere."""

from pathlib import Path

from icfg.models import UViT
from icfg.models.autoencoder import load_autoencoder
from icfg.models.latent_normalization import read_latent_normalization
from icfg.models.official import HEAD_WIDTH, official_heads, read_official
from icfg.models.registry import CLIP_TOKENS
from icfg.models.text_encoder import load_text_encoder
from icfg.models.uvit_config import UViTConfig
from icfg.runtime.errors import require, warn
from icfg.runtime.nested import Settings, merged
from icfg.runtime.sections import stored_form, updated
from icfg.storage.checkpoint import Tensors, write_checkpoint
from icfg.storage.exporting import load_for_export, record_encoder_fingerprint
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.run import Run

_FROM_THE_WEIGHTS = ("model", "encoders", "guidance", "sampler")


def import_weights(
    source: str, out: Path, settings: Settings, encoders: Settings, weights_name: str | None = None
) -> None:
    """Make a run of a checkpoint, an export or Stable Diffusion.

    `settings` are a whole config, which says what the weights do not. `encoders` are those that the user named.
    """
    metadata, weights = load_for_export(source, weights_name)
    overrides = {key: value for key, value in encoders.items() if value is not None}
    metadata = record_encoder_fingerprint(metadata, overrides.get("autoencoder", metadata.encoders.autoencoder))
    _write_run(out, updated(metadata, {"encoders": overrides}), weights, settings)


def import_official(path: Path, out: Path, settings: Settings, own_model: Settings, heads: int | None) -> None:
    """Make a run of a U-ViT file.

    `settings` are a whole config, and `own_model` is the part of its `model` section that the user wrote. A shipped
    config may describe another network than the file's. `heads` wins over both.
    """
    weights, sizes, shapes = read_official(path)
    if heads is None:
        heads = _choose_heads(path, sizes["width"], settings["model"], own_model)
    require(heads > 0 and sizes["width"] % heads == 0, f"{heads} heads do not divide {path}'s width, {sizes['width']}")
    network = UViT.from_weights(weights, UViTConfig(**sizes, heads=heads), shapes)
    model = _process_settings(path, sizes, settings["model"], own_model) | stored_form(network.config)
    metadata = _describe_official(network, settings | {"model": model})
    print(
        f"taking {path} as a U-ViT with {heads} heads and model.prediction {metadata.model.prediction}; "
        f"encoders.latent_scale is {metadata.encoders.latent_scale}"
    )
    _write_run(
        out, metadata, {name: value.contiguous().clone() for name, value in network.state_dict().items()}, settings
    )


def _choose_heads(path: Path, width: int, model: Settings, own_model: Settings) -> int:
    """Return the config's number of heads, unless it was written for another width."""
    if "heads" in own_model and own_model.get("width", width) == width:
        return own_model["heads"]
    is_left_over = "width" in own_model and model.get("heads") == UViTConfig.heads  # From the default width.
    if model.get("width") == width and not is_left_over:
        return model["heads"]
    heads = official_heads(width)
    if "heads" in own_model:
        require(
            own_model["heads"] == heads,
            f"the config has {own_model['heads']} heads at width {own_model['width']}, but {path} has width {width}; "
            f"correct the config, or give the file's number as --model.heads (an official model has {heads})",
        )
    else:
        warn(
            f"{path} does not record its number of heads, and the config gives none for width {width}. icfg assumes "
            f"{heads}, of {HEAD_WIDTH} channels each as in the official models; for another number, give --model.heads"
        )
    return heads


def _process_settings(path: Path, sizes: Settings, model: Settings, own_model: Settings) -> Settings:
    """Return the config's process if it was written for this network. An official one predicts the noise."""
    if model["prediction"] == "noise":
        return {}
    network = sizes | {"backbone": "uvit", "qk_norm": False, "text_tokens": CLIP_TOKENS}
    written = own_model if "prediction" in own_model else model
    if all(written.get(key, value) == value for key, value in network.items()):
        return model | network
    warn(
        f"the config's model.prediction {model['prediction']} is for another network, so {path} is taken to predict "
        "the noise; if it does not, set model.prediction in a config that has the file's sizes"
    )
    return {}


def _write_run(out: Path, metadata: CheckpointMetadata, weights: Tensors, settings: Settings) -> None:
    changes = {
        "run_dir": str(out.absolute()),
        "data": {"resolution": metadata.resolution},
        "evaluation": {"weights": metadata.preferred},
        "train": {"steps": max(1, metadata.step)},
    }
    sections = {name: stored_form(getattr(metadata, name)) for name in _FROM_THE_WEIGHTS}
    run = Run(out)
    with run.writing():
        run.write_config(merged(settings, changes) | sections)
        write_checkpoint(run.checkpoint_folder(metadata.step), metadata, {metadata.preferred: weights})
        run.note_saved(metadata.step)


def _describe_official(network: UViT, settings: Settings) -> CheckpointMetadata:
    sections = {name: settings[name] for name in _FROM_THE_WEIGHTS}
    metadata = updated(CheckpointMetadata(), sections)
    autoencoder = load_autoencoder(metadata.encoders.autoencoder)
    text_encoder = load_text_encoder(network.config, metadata.encoders)
    shapes = network.shapes
    require(
        (shapes.channels, shapes.text_width) == (autoencoder.channels, text_encoder.width),
        f"the file takes {shapes.channels} latent channels and text states {shapes.text_width} wide, "
        f"but the config's encoders give {autoencoder.channels} and {text_encoder.width}",
    )
    # The official code applies a scale, and no shift or per-channel statistics.
    scale = metadata.encoders.latent_scale or read_latent_normalization(metadata.encoders.autoencoder).scale
    overrides = {
        "encoders": {"latent_scale": scale},
        "fingerprints": {"clip": text_encoder.fingerprint},
        "resolution": shapes.size * autoencoder.stride,
        "training_sets": (),
    }
    return updated(metadata, overrides).with_autoencoder(autoencoder)
