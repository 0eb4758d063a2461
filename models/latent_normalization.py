"""The affine map between an autoencoder's latents and the backbone's inputs. This module does not import torch."""

import json
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from icfg.models.config import PIXELS
from icfg.models.hub import locate
from icfg.runtime.errors import UserError, require

if TYPE_CHECKING:
    import torch

# U-ViT's scale for Stable Diffusion's encoder. The configs of sd-vae-ft-ema and sd-vae-ft-mse have no scaling_factor.
UVIT_LATENT_SCALE = 0.23010
STABLE_DIFFUSION_LATENT_SCALE = 0.18215  # diffusers writes this value when it saves a VAE that had none.


@dataclass(frozen=True)
class LatentNormalization:
    """The backbone's input is (latent − shift − mean) × scale / std. `mean` and `std` are per channel, or empty."""

    scale: float
    shift: float = 0.0
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def create_offset_and_gain(self, device: "torch.device") -> "tuple[torch.Tensor | float, torch.Tensor | float]":
        """Return the terms of (latent − offset) × gain, as floats or as tensors of shape (channels, 1, 1)."""
        import torch

        def create_tensor(values: list[float]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)

        offset = create_tensor([self.shift + mean for mean in self.mean]) if self.mean else self.shift
        gain = create_tensor([self.scale / std for std in self.std]) if self.std else self.scale
        return offset, gain


def read_latent_normalization(autoencoder_name: str) -> LatentNormalization:
    """Read the normalization from the autoencoder's config.json. `latents_mean` takes priority over `shift_factor`."""
    if autoencoder_name == PIXELS:
        return LatentNormalization(scale=1.0)
    path = locate(autoencoder_name, "config.json")
    try:
        config = {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
    except (ValueError, AttributeError):
        raise UserError(f"{path} is not a JSON object") from None

    def read_number(key: str, default: float, is_positive: bool) -> float:
        value = config.get(key, default)
        expected = "a positive number" if is_positive else "a finite number"
        require(_is_number(value, is_positive), f"{key} in {path} must be {expected}, got {value!r:.80}")
        return float(value)

    def read_per_channel(key: str, is_positive: bool) -> tuple[float, ...]:
        if key not in config:
            return ()
        values, channel_count = config[key], config.get("latent_channels", 4)
        has_length = isinstance(values, list) and len(values) == channel_count
        require(
            has_length and all(_is_number(value, is_positive) for value in values),
            f"{key} in {path} must be a list of {channel_count} {'positive' if is_positive else 'finite'} numbers, "
            f"one per latent channel, got {values!r:.80}",
        )
        return tuple(map(float, values))

    mean = read_per_channel("latents_mean", is_positive=False)
    return LatentNormalization(
        scale=read_number("scaling_factor", UVIT_LATENT_SCALE, is_positive=True),
        shift=0.0 if mean else read_number("shift_factor", 0.0, is_positive=False),
        mean=mean,
        std=read_per_channel("latents_std", is_positive=True),
    )


def _is_number(value: Any, is_positive: bool) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and (value > 0 or not is_positive)
