"""Stable Diffusion 1.x and 2.x as a backbone: its settings, and those that its own config files dictate."""

import importlib.util
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from icfg.models.hub import locate
from icfg.models.latent_normalization import STABLE_DIFFUSION_LATENT_SCALE
from icfg.models.registry import BACKBONES, BackboneConfig, InputShapes
from icfg.runtime.errors import UserError, require, warn_for_all
from icfg.runtime.nested import Settings
from icfg.runtime.sections import ModelName
from icfg.runtime.type_checks import check_types

if TYPE_CHECKING:
    from torch import Tensor

    from icfg.models.stable_diffusion import StableText, StableUnet

PIPELINE_INDEX = "model_index.json"  # The file that marks a diffusers pipeline.
PUBLISHED_DEFAULT_V = 0.25  # The paper's guidance.v for Stable Diffusion without an adapter.
_SCHEDULE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "num_train_timesteps": 1000,
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
}
_PREDICTIONS = {"epsilon": "noise", "v_prediction": "velocity"}
# The parts that icfg runs, with the classes that they may have.
_PARTS = {
    "unet": ("UNet2DConditionModel",),
    "vae": ("AutoencoderKL",),
    "text_encoder": ("CLIPTextModel",),
    "tokenizer": ("CLIPTokenizer", "CLIPTokenizerFast"),
}
_HARMLESS_PARTS = ("scheduler", "safety_checker", "feature_extractor", "image_encoder")
# A U-Net with one of these settings needs an input besides the latents, the time and the text.
_FURTHER_INPUTS = {
    "addition_embed_type": "added embeddings, as in SDXL",
    "class_embed_type": "class or image embeddings, as in unCLIP",
    "num_class_embeds": "class labels or noise levels",
    "encoder_hid_dim_type": "projected embeddings, as with an IP-Adapter",
    "time_cond_proj_dim": "the guidance scale, as in a distilled model",
}
_INPUT_CHANNELS = {5: "depth-to-image", 7: "upscaling", 8: "image editing or upscaling", 9: "inpainting"}
_ONLY_PLAIN = (
    "icfg loads only text-to-image Stable Diffusion 1.x and 2.x; docs/diffusers.md lists the pipelines that `use_icfg` "
    "can guide"
)


@BACKBONES.register("stable_diffusion")
@dataclass(frozen=True)
class StableDiffusionConfig(BackboneConfig):
    """Stable Diffusion's frozen U-Net, with a LoRA adapter on its attention.

    Args:
        stable_diffusion: A diffusers Stable Diffusion 1.x or 2.x, by hub name or folder. Giving it chooses this
            backbone.
        lora_rank: Rank of the adapter that is trained.
    """

    CHOSEN_BY = "stable_diffusion"
    HARMLESS = ("stable_diffusion",)  # The model may move, as a run knows it by its fingerprint.
    export_names = ("pytorch_lora_weights",)

    stable_diffusion: ModelName | None = None
    lora_rank: int = 4

    def __post_init__(self) -> None:
        check_types(self, "model")
        require(self.stable_diffusion, "model.stable_diffusion must name the model, by hub name or folder")
        require(0 < self.lora_rank <= 16384, "model.lora_rank must be above 0 and at most 16384")

    @property
    def name(self) -> str:
        return str(self.stable_diffusion)

    def build(self, shapes: InputShapes) -> "StableUnet":
        from icfg.models.stable_diffusion import StableUnet

        return StableUnet(self, shapes, with_adapter=True)

    def load(self, shapes: InputShapes, weights: dict[str, "Tensor"]) -> "StableUnet":
        """With no weights, this gives the model as it was published."""
        from icfg.models.stable_diffusion import StableUnet

        network = StableUnet(self, shapes, with_adapter=bool(weights))
        network.load_state_dict(weights)
        return network

    def own_autoencoder(self) -> str:
        return f"{self.name}/vae"

    def load_own_text_encoder(self) -> "StableText":
        from icfg.models.stable_diffusion import StableText

        return StableText(self.name)

    def implied_settings(self) -> Settings:
        """Read the model's own config files, and refuse a model that is not plain Stable Diffusion 1.x or 2.x."""
        name = self.name
        unused_parts = self._check_parts()
        require_extra()
        scheduler, unet, vae = self.scheduler(), self._read("unet/config.json"), self._read("vae/config.json")
        self._check_inputs(unet, vae)
        kind = str(scheduler.get("_class_name"))
        require(not re.search("EDM|FlowMatch|Cosine", kind), f"{name} has another noise schedule, that of {kind}")
        for key, value in _SCHEDULE.items():
            found = scheduler.get(key, value)
            require(found == value, f"{name} has another noise schedule: {key} is {found}")
        require(scheduler["prediction_type"] in _PREDICTIONS, f"{name} predicts the {scheduler['prediction_type']}")
        latent_size = self._latent_size(unet)
        if unused_parts:
            warn_for_all(f"{name} is used as plain text-to-image, without its {', '.join(unused_parts)}")
        return {
            "model": {
                "prediction": _PREDICTIONS[scheduler["prediction_type"]],
                "text_tokens": self._read("text_encoder/config.json")["max_position_embeddings"],
            },
            "encoders": {
                "autoencoder": self.own_autoencoder(),
                "latent_scale": vae.get("scaling_factor", STABLE_DIFFUSION_LATENT_SCALE),
            },
            "data": {"resolution": latent_size * 2 ** (len(vae["block_out_channels"]) - 1)},
        }

    def _check_parts(self) -> list[str]:
        """Refuse a pipeline that lacks Stable Diffusion's parts, whatever its class. Returns its further parts."""
        index = self._read(PIPELINE_INDEX)
        kind = str(index.get("_class_name", "pipeline"))
        # A part is listed as [library, class], and an absent one as [null, null].
        listed = {part: entry for part, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
        parts = {part: entry[1] for part, entry in listed.items() if entry[1] and not part.startswith("_")}
        require("XL" not in kind, f"{self.name} is SDXL, saved from a {kind}; {_ONLY_PLAIN}")
        for part, classes in _PARTS.items():
            found = f"whose {part} is a {parts[part]}, not a {classes[0]}" if part in parts else f"with no {part}"
            require(parts.get(part) in classes, f"{self.name} is a {kind} {found}; {_ONLY_PLAIN}")
        return [part for part in parts if part not in (*_PARTS, *_HARMLESS_PARTS)]

    def _check_inputs(self, unet: dict[str, Any], vae: dict[str, Any]) -> None:
        """Refuse networks that take more than an RGB image's latents, the time and the text."""
        channels, latent_channels = unet.get("in_channels", 4), vae.get("latent_channels", 4)
        require(
            channels == latent_channels,
            f"the U-Net of {self.name} is for {_INPUT_CHANNELS.get(channels, 'another task')}: it takes {channels} "
            f"channels, and the latents have {latent_channels}; {_ONLY_PLAIN}",
        )
        for key, needed in _FURTHER_INPUTS.items():
            require(not unet.get(key), f"the U-Net of {self.name} also takes {needed} ({key}); {_ONLY_PLAIN}")
        colours = vae.get("out_channels", 3)
        require(colours == 3, f"the VAE of {self.name} gives {colours} channels, and not RGB; {_ONLY_PLAIN}")

    def _latent_size(self, unet: dict[str, Any]) -> int:
        size = unet.get("sample_size")
        sides: list[Any] = size if isinstance(size, list) and len(size) == 2 else [size, size]
        require(
            sides[0] == sides[1] and isinstance(sides[0], int) and sides[0] > 0,
            f"the sample_size in unet/config.json of {self.name} is {json.dumps(size)}, but icfg makes only square "
            "images; set it to the side of the latents, or call `use_icfg` on diffusers' pipeline",
        )
        # Before 0.9, diffusers saved a sample size of 32 for Stable Diffusion 1.x. Its pipeline mends that as here.
        if isinstance(size, int) and re.match(r"0\.[0-8]\.", str(unet.get("_diffusers_version"))):
            return max(64, size)
        return sides[0]

    def scheduler(self) -> dict[str, Any]:
        """Return the settings of the model's own scheduler."""
        return {"prediction_type": "epsilon", **self._read("scheduler/scheduler_config.json")}

    def _read(self, filename: str) -> dict[str, Any]:
        path = locate(self.name, filename)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise UserError(f"{path} is not a JSON object") from None


def require_extra() -> None:
    for module in ("transformers", "peft"):
        require(
            importlib.util.find_spec(module),
            f"Stable Diffusion needs {module}; in icfg's checkout: pip install '.[sd]'",
        )
