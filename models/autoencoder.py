"""Between uint8 images and latents. Moments are a latent's mean and log-variance, joined along the channels."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from icfg.models.config import PIXELS
from icfg.models.hub import fingerprint, locate
from icfg.models.pretrained import load_pretrained, weight_files
from icfg.runtime.errors import require
from icfg.runtime.fingerprints import tensors_fingerprint

_WEIGHTS = "diffusion_pytorch_model"
_ENCODER_PREFIXES = ("encoder.", "quant_conv.")


def draw_latents(moments: Tensor, noise: Tensor) -> Tensor:
    """Draw a latent from each image's Gaussian, given standard normal `noise`."""
    mean, log_variance = moments.float().chunk(2, dim=1)
    return mean + (0.5 * log_variance.clamp(-30, 20)).exp() * noise


def to_uint8(pixels: Tensor) -> Tensor:
    """Convert pixels from [−1, 1] to uint8, as a PNG file would store them."""
    return (pixels.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)


def autoencoder_batch_size(at_256: int, resolution: int) -> int:
    """Scale down a batch size that suits 256×256, since an autoencoder's activations grow with the pixels."""
    return max(1, at_256 * 256**2 // max(256, resolution) ** 2)


def redo_overflowed(outputs: Tensor, inputs: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute each image of `outputs` that is not finite again, in float32. Some VAEs overflow in fp16."""
    if outputs.isfinite().all():
        return outputs
    outputs = outputs.to(torch.float32, copy=True)
    with torch.autocast(inputs.device.type, enabled=False):
        for row, finite in enumerate(outputs.isfinite().flatten(1).all(dim=1).tolist()):
            if not finite:
                outputs[row] = function(inputs[row : row + 1])[0]  # One image at a time needs no more memory.
    return outputs


class Pixels(nn.Module):
    """No autoencoder: the latent is the image."""

    fingerprint, encoder_fingerprint, stride, channels = PIXELS, PIXELS, 1, 3

    def encode(self, images: Tensor) -> Tensor:
        mean = images / 127.5 - 1
        return torch.cat([mean, torch.full_like(mean, -30)], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        return latents


def vae_fingerprint(name: str) -> str:
    return fingerprint(*weight_files(name, _WEIGHTS))


class Vae(nn.Module):
    """A diffusers AutoencoderKL. It neither shifts nor scales its latents."""

    def __init__(self, name: str) -> None:
        super().__init__()
        from diffusers import AutoencoderKL  # It is slow to import, and training in pixels does without it.

        config, self.fingerprint = locate(name, "config.json"), vae_fingerprint(name)
        kind = AutoencoderKL.load_config(config).get("_class_name")
        require(kind == "AutoencoderKL", f"{name} holds a {kind}, not an AutoencoderKL")
        self.vae = load_pretrained(AutoencoderKL, name, _WEIGHTS).to(memory_format=torch.channels_last)
        self.stride = 2 ** (len(self.vae.config.block_out_channels) - 1)
        self.channels = self.vae.config.latent_channels
        # The loaded model has the same tensor names whichever version of diffusers saved the file.
        tensors = sorted(self.vae.state_dict().items())
        self.encoder_fingerprint = tensors_fingerprint(
            item for item in tensors if item[0].startswith(_ENCODER_PREFIXES)
        )

    def encode(self, images: Tensor) -> Tensor:
        pixels = (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)
        return self.vae.encode(pixels).latent_dist.parameters

    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents.contiguous(memory_format=torch.channels_last)).sample


Autoencoder = Pixels | Vae


def load_autoencoder(name: str) -> Autoencoder:
    return (Pixels() if name == PIXELS else Vae(name)).eval().requires_grad_(False)
