"""The networks of step 0: the encoders that fit the data, around new weights or those of `init_from`."""

from dataclasses import replace

from torch import Tensor

from icfg.datasets.manifest import Dataset
from icfg.diffusion.process import check_process
from icfg.evaluation.overlap import OverlapCheck
from icfg.models.autoencoder import Autoencoder, load_autoencoder
from icfg.models.backbone import Backbone
from icfg.models.decoder_exchange import AutoencoderIdentity, require_same_encoder
from icfg.models.latent_normalization import read_latent_normalization
from icfg.models.text_encoder import load_text_encoder
from icfg.pipeline import Pipeline, input_shapes
from icfg.runtime import processes
from icfg.runtime.errors import require
from icfg.runtime.nested import Settings, differences
from icfg.runtime.plugin_code import code_digest
from icfg.runtime.sections import settings_that_count
from icfg.runtime.seeding import seeded
from icfg.storage.lineage import Lineage
from icfg.storage.locate import Loaded
from icfg.storage.metadata import CheckpointMetadata
from icfg.training.config import Config


def initial_pipeline(
    metadata: CheckpointMetadata, dataset: Dataset, seed: int, given: Loaded | None, begun: CheckpointMetadata | None
) -> Pipeline:
    """Build what `metadata` describes, and fill in its fingerprints and its latent normalization.

    `given` holds the weights of `init_from`, and `begun` describes the checkpoint that a run or a branch continues
    from. Trained weights keep their latent normalization, and new ones get the autoencoder's.
    """
    backbone_config, encoders = metadata.model.backbone_config, metadata.encoders
    check_process(metadata.model.process, metadata.model.prediction)
    text_encoder, autoencoder = load_text_encoder(backbone_config, encoders), load_autoencoder(encoders.autoencoder)
    metadata = replace(metadata, fingerprints={"clip": text_encoder.fingerprint}).with_autoencoder(autoencoder)
    is_pretrained = backbone_config.own_autoencoder() is not None
    # Only CLIP's own text tower must be the one that the shards were made with.
    uses_dataset_clip = encoders.text == "clip" and not is_pretrained
    dataset.require_encoders(metadata.resolution, {"clip": text_encoder.fingerprint} if uses_dataset_clip else {})
    if begun is None:
        require_dataset_encoder(dataset, autoencoder)
    else:  # The shards were checked against the autoencoder of `begun` when that run or branch was created.
        require(
            autoencoder.fingerprint == begun.fingerprints["autoencoder"],
            f"encoders.autoencoder is {encoders.autoencoder} (fingerprint {autoencoder.fingerprint}), but a resumed "
            f"run keeps {begun.encoders.autoencoder} (fingerprint {begun.fingerprints['autoencoder']}). To exchange "
            "the decoder, give --encoders.autoencoder to sample.py or tools/evaluate.py",
        )
    trained = given.checkpoint.metadata if given else begun
    if trained or not is_pretrained:  # Stable Diffusion's pipeline applies only the scale.
        source = trained.latent_normalization if trained else read_latent_normalization(encoders.autoencoder)
        metadata = replace(metadata, latent_shift=source.shift, latent_mean=source.mean, latent_std=source.std)

    shapes = input_shapes(metadata, autoencoder, text_encoder)
    with seeded(seed):
        if given is None:
            network = backbone_config.build(shapes)
        else:
            changes = differences(essentials(given.checkpoint.metadata), essentials(metadata))
            require(not changes, f"init_from does not fit the config (its → the config's): {'; '.join(changes)}")
            require_same_encoder(
                autoencoder,
                given.checkpoint.metadata.autoencoder_identity,
                f"init_from was trained with another autoencoder than encoders.autoencoder, {encoders.autoencoder}",
            )
            require(
                given.tensors,
                "init_from holds no trained weights; name Stable Diffusion as model.stable_diffusion alone",
            )
            network = backbone_config.load(shapes, given.tensors)
    require(isinstance(network, Backbone), f"the network of {metadata.model.backbone} must inherit from Backbone")
    for name, tensor in network.state_dict().items():  # The first save would fail, and lose the steps before it.
        require(tensor.isfinite().all(), f"{name} is not finite; register a mask with persistent=False")
    if code_digest(backbone_config):
        with seeded(seed + 1):
            _require_same_tensors(network, backbone_config.load(shapes, network.state_dict()))
    return Pipeline(network, text_encoder, autoencoder, metadata, processes.join().device)


def verify_lineage(config: Config, check: OverlapCheck, lineage: Lineage, weights_name: str) -> Lineage:
    """Run the overlap check on the weights that training starts from, unless it takes no score or validation loss."""
    if config.train.validate_every or (config.evaluation.every and config.evaluation.metrics):
        return check.verify(lineage, weights_name, for_training=True)
    return lineage


def require_dataset_encoder(dataset: Dataset, autoencoder: Autoencoder) -> None:
    """Refuse an autoencoder whose encoder did not produce the dataset's latents. Its decoder may differ."""
    expected = AutoencoderIdentity(
        dataset.manifest.encoders["autoencoder"], dataset.manifest.fingerprints["autoencoder"]
    )
    message = f"the shards in {dataset.folder} were made with another encoder than encoders.autoencoder"
    require_same_encoder(autoencoder, expected, message)


def _require_same_tensors(network: Backbone, reloaded: Backbone) -> None:
    """Refuse a network with a random tensor outside its state. It would be another network once it was loaded."""
    for (prefix, module), copy in zip(network.named_modules(), reloaded.modules(), strict=True):
        attributes = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        for name, tensor in (attributes | dict(module.named_buffers(recurse=False))).items():
            require(
                tensor.equal(getattr(copy, name)),
                f"{f'{prefix}.{name}'.lstrip('.')} is drawn at random but is not in the backbone's state_dict, so a "
                "checkpoint would lose it; register it as a persistent buffer",
            )


def essentials(metadata: CheckpointMetadata) -> Settings:
    """Return what must be equal for one model's weights to serve another. How they were trained does not matter.

    The autoencoder is checked separately, because its decoder may differ.
    """
    model = metadata.model
    free = (*model.backbone_config.training_settings, *model.process.training_settings)
    return {
        "model": {name: value for name, value in settings_that_count(model).items() if name not in free},
        "encoders": settings_that_count(metadata.encoders) | {"clip": metadata.fingerprints["clip"]},
        "data": {"resolution": metadata.resolution},
    }
