"""Reproduces Pillow's preprocessing for a batch on the device.

Images are square uint8 tensors of shape (batch, 3, side, side).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def to_pil(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(image) for image in images.permute(0, 2, 3, 1).cpu().numpy()]


def bicubic(images: Tensor, size: int) -> Tensor:
    """Resize with Pillow's bicubic filter, and return floats from 0 to 255."""
    return F.interpolate(images.float(), (size, size), mode="bicubic", antialias=True).clamp(0, 255)


def bicubic_8_bit(images: Tensor, size: int) -> Tensor:
    """Resize as Pillow resizes an RGB image: use 22-bit weights, and round the pixels after each axis.

    Resizing in floating point would change r by 0.004.
    """
    side = images.shape[-1]
    # Resizing the identity matrix along one axis gives the filter's weights, with shape (side, size).
    identity = torch.eye(side, dtype=torch.float64, device=images.device)[None, None]
    weights = F.interpolate(identity, (side, size), mode="bicubic", antialias=True)[0, 0]
    weights = (weights * 2**22).round() / 2**22
    for _ in range(2):  # Each round resizes the last axis and then swaps the two axes.
        images = (images.double() @ weights + 0.5).floor().clamp(0, 255).mT
    return images.float().contiguous()


def normalised(images: Tensor, size: int, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Resize the images, scale them to [0, 1], and standardise each channel with its `mean` and `std`."""
    return normalize_channels(bicubic_8_bit(images, size), mean, std)


def normalize_channels(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Scale pixel values from [0, 255] to [0, 1], and standardize each channel with its `mean` and `std`."""
    channels = (images / 255).unbind(dim=1)
    return torch.stack([(channel - m) / s for channel, m, s in zip(channels, mean, std, strict=True)], dim=1)
