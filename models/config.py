"""The `encoders` section of the config, and the CLIP model that it names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from icfg.models.registry import CLIP_MODELS, CLIP_TOKENS, TEXT_ENCODERS, ClipModel, TextEncoderConfig
from icfg.runtime.errors import require
from icfg.runtime.sections import ModelName, Section, choice

if TYPE_CHECKING:
    from icfg.models.text_encoder import TextEncoder

PIXELS = "pixels"  # The name that stands for no autoencoder.


@dataclass(frozen=True)
class OpenClipModel(ClipModel):
    """An open_clip model, by folder or hub name."""

    name: str

    def load_text_tower(self) -> Any:
        from icfg.models.clip import ClipText

        return ClipText(self.name).eval().requires_grad_(False)

    def load_image_tower(self) -> Any:
        from icfg.models.clip import ClipImage

        return ClipImage(self.name).eval().requires_grad_(False)


@TEXT_ENCODERS.register("clip")
@dataclass(frozen=True)
class ClipTextConfig(TextEncoderConfig):
    """The text tower of `encoders.clip`."""

    max_tokens = CLIP_TOKENS

    def load(self, encoders: "EncodersConfig") -> "TextEncoder":
        return encoders.clip_model.load_text_tower()


@dataclass(frozen=True)
class EncodersConfig(Section):
    """The frozen networks around the backbone.

    Args:
        autoencoder: A diffusers AutoencoderKL by hub name or folder, or "pixels" for no autoencoder. Another one
            with the same encoder may replace it, to exchange the decoder.
        clip: The model that gives the similarity r and the CLIP score: an open_clip model by hub name or folder, or
            "scene-words" for the toy data set.
        latent_scale: Factor by which the autoencoder's latents are multiplied before the backbone sees them. With
            null, it is that of the weights that training continues from, or else the autoencoder's scaling_factor.
        text: The text encoder, whose states the backbone reads. clip is the text tower of encoders.clip.
    """

    NAME = "encoders"
    HARMLESS: ClassVar = ("autoencoder", "clip")  # These names may change, as a run knows its encoders by weights.

    autoencoder: ModelName = "stabilityai/sd-vae-ft-ema"
    clip: ModelName = "timm/vit_large_patch14_clip_224.openai"
    latent_scale: float | None = None
    text: str = choice(TEXT_ENCODERS, "clip")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.latent_scale is None or 0 < self.latent_scale < float("inf"),
            f"encoders.latent_scale must be a positive number or null, got {self.latent_scale}",
        )

    @property
    def clip_model(self) -> ClipModel:
        registered = CLIP_MODELS.entries.get(self.clip)
        return registered() if registered else OpenClipModel(self.clip)
