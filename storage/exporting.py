"""Exporting weights, to share them or to use them in other tools."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from icfg.models.local_names import shareable_name
from icfg.models.official import HEAD_WIDTH
from icfg.models.registry import BACKBONES, CLIP_TOKENS
from icfg.runtime.errors import UserError, require
from icfg.runtime.files import replacing
from icfg.runtime.nested import Settings
from icfg.runtime.sections import stored_form
from icfg.storage.checkpoint import Tensors, write_checkpoint
from icfg.storage.lineage import embed_signatures, read_lineage, redact_lineage
from icfg.storage.locate import load_weights
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.search import find_weights


def load_for_export(source: str, which: str | None) -> tuple[CheckpointMetadata, Tensors]:
    """Load one set of weights, to be stored as the `preferred` ones, and drop what only resuming needs."""
    checkpoint, which, weights = load_weights(source, which).warn_of_early_ema()
    checkpoint.metadata.require_own_plugins(checkpoint.metadata.model)
    print(f"taking the {which} weights of {checkpoint.folder}")
    metadata = replace(
        checkpoint.metadata,
        preferred="model" if which == "model" else "ema",
        initial_share=checkpoint.metadata.early_ema_share(which),
        policy=checkpoint.metadata.policy_name,
        permanent=True,
        recipe={},
        progress={},
        training_sets=embed_signatures(read_lineage(checkpoint, source)),
    )
    return metadata, weights


def record_encoder_fingerprint(metadata: CheckpointMetadata, autoencoder_name: str) -> CheckpointMetadata:
    """Fill in a missing `encoder_fingerprint` before `autoencoder_name` replaces the name that it is computed from."""
    if autoencoder_name != metadata.encoders.autoencoder:
        with suppress(UserError):  # The autoencoder has moved, and loading checks all of its weights.
            return replace(metadata, encoder_fingerprint=metadata.autoencoder_identity.load_encoder_fingerprint())
    return metadata


def export_weights(source: str, out: Path, which: str | None, places: Settings) -> None:
    """Write the weights with a config and a model card. This builds no network, so it needs no plugin."""
    metadata, weights = load_for_export(source, which)
    metadata = record_encoder_fingerprint(metadata, metadata.moved(places).encoders.autoencoder).moved(places)
    require(weights, f"{source} has no adapter to export")
    backbone = BACKBONES.entries.get(metadata.model.backbone)
    names = [metadata.preferred, *(backbone.export_names if backbone else ())]
    metadata = replace(metadata, training_sets=redact_lineage(metadata.training_sets or ()))
    shared = metadata.renamed(shareable_name)
    run = find_weights(source, which).run()
    card = _model_card(shared, weights, run.planned_steps() if run else None)
    write_checkpoint(out, shared, dict.fromkeys(names, weights), card)
    if shared != metadata:
        print(
            "the export holds no local path, so only this machine finds the models that are folders here. To share it, "
            "export with their hub names in --encoders.autoencoder, --encoders.clip or --model.stable_diffusion"
        )


def _model_card(metadata: CheckpointMetadata, weights: Tensors, planned_steps: int | None) -> str:
    steps = f"{metadata.step:,}" if metadata.step else "not recorded"
    if planned_steps:
        steps += f" of {planned_steps:,}; the run was unfinished"
    if metadata.initial_share:
        steps += f"; the EMA is still {metadata.initial_share:.0%} its initial value"
    model, encoders, guidance = metadata.model, metadata.encoders, metadata.resolved_guidance
    return f"""---
library_name: icfg
pipeline_tag: text-to-image
tags: [inner-classifier-free-guidance]
---
# Text to images of {metadata.resolution}×{metadata.resolution}

```python
from icfg.pipeline import Pipeline

Pipeline.from_pretrained("FOLDER_OR_HUB_NAME")(["a red bus"], seed=0)[0].save("bus.png")
```

If a plugin defines a part that is named below, import the plugin's file first.

| | |
| --- | --- |
| parameters | {sum(value.numel() for value in weights.values()):,} |
| model | {_listed(stored_form(model))} |
| encoders | {_listed(stored_form(encoders))} |
| training steps | {steps} |
| default guidance | w = {guidance.w}, v = {guidance.v}, m = {guidance.m}, β = {guidance.beta} |
| default solver | {metadata.sampler.solver}, {metadata.sampler.steps} steps |
"""


def _listed(settings: Settings) -> str:
    return ", ".join(f"{key} `{value}`" for key, value in settings.items())


def export_official(source: str, out: Path, which: str | None) -> None:
    """Write a .pth file for baofff/U-ViT, unless that code would misread the network."""
    metadata, weights = load_for_export(source, which)
    model = metadata.model
    require(model.backbone == "uvit", f"{source} is not a U-ViT")
    width, heads = model.options["width"], model.options["heads"]
    require(
        (model.prediction, model.text_tokens, width) == ("noise", CLIP_TOKENS, HEAD_WIDTH * heads),
        f"an official file implies noise prediction, {CLIP_TOKENS} text tokens and heads {HEAD_WIDTH} wide; "
        f"this model has {model.prediction}, {model.text_tokens} and {width // heads}",
    )
    require(not model.options["qk_norm"], "the official code has no QK-norm")
    require(metadata.encoders.text == "clip", "the official code has no other text encoder than CLIP")
    require(not metadata.latent_shift, "the official code does not apply an autoencoder's shift_factor")
    require(
        not (metadata.latent_mean or metadata.latent_std),
        "the official code does not apply an autoencoder's latents_mean and latents_std",
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial, partial.open("wb") as file:
        torch.save({name: value.clone() for name, value in weights.items()}, file)
