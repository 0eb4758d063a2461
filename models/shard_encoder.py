"""The networks that preparation is handed: they give a shard its latents, its token ids and its similarities."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from icfg.models.autoencoder import autoencoder_batch_size, load_autoencoder, redo_overflowed
from icfg.models.config import EncodersConfig
from icfg.models.registry import CLIP_TOKENS
from icfg.runtime.compilation import compiled_for
from icfg.runtime.precision import inference_precision


class AutoencoderAndClip:
    """The autoencoder and both towers of CLIP, on one device."""

    max_tokens = CLIP_TOKENS

    def __init__(self, config: EncodersConfig, device: torch.device, resolution: int) -> None:
        self._autoencoder = load_autoencoder(config.autoencoder).to(device)
        self._text = config.clip_model.load_text_tower().to(device)
        self._image = config.clip_model.load_image_tower().to(device)
        self._encode: Callable[..., Tensor] = self._autoencoder.encode
        self.device = device
        self.stride, self.channels = self._autoencoder.stride, self._autoencoder.channels
        self.names = {"autoencoder": config.autoencoder, "clip": config.clip}
        self.fingerprints = {"autoencoder": self._autoencoder.fingerprint, "clip": self._text.fingerprint}
        if device.type == "cuda":
            self.batch_size = autoencoder_batch_size(50, resolution)
        else:
            self.batch_size = 16 if resolution <= 128 else autoencoder_batch_size(4, resolution)

    def compile(self) -> None:
        self._encode = compiled_for(self._autoencoder.encode, self.batch_size)

    def tokenize(self, caption: str) -> list[int]:
        return self._text.tokenize(caption)

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images' moments in fp16 and their embeddings, both on the CPU."""
        moments = self.moments(images)
        with inference_precision(self.device):
            embeddings = self._image.embed(images)
        return moments.cpu(), embeddings.cpu()

    @torch.no_grad()
    def embed_captions(self, captions: Sequence[str]) -> Tensor:
        """Return the captions' embeddings, on the CPU."""
        with inference_precision(self.device):
            return self._text.embed(captions).cpu()

    @torch.no_grad()
    def moments(self, images: Tensor) -> Tensor:
        """Return the mean and the log-variance of each image's latent, in fp16."""
        with inference_precision(self.device):
            moments = self._encode(images)
        return redo_overflowed(moments, images, self._autoencoder.encode).half()
