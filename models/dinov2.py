"""DINOv2 (Oquab et al., 2023) in timm's format. It is an extractor for scores, and the teacher of REPA."""

import json
import math

import timm
import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors import safe_open
from torch import Tensor, nn

from icfg.models.hub import fingerprint, locate
from icfg.models.images import IMAGENET_MEAN, IMAGENET_STD, normalised
from icfg.runtime.errors import UserError

PATCH_SIZE = 14


def official_positions(positions: Tensor, side: int) -> Tensor:
    """Resize DINOv2's position embeddings, (1, 1 + patches, width), to `side` × `side` patches as its own code does.

    That code adds 0.1 to the side and does not antialias. timm's resizing differs in both, and gives other features.
    """
    stored = math.isqrt(positions.shape[1] - 1)
    if stored == side:
        return positions
    grid = rearrange(positions[:, 1:].float(), "1 (h w) d -> 1 d h w", h=stored)
    grid = F.interpolate(grid, scale_factor=(side + 0.1) / stored, mode="bicubic")
    return torch.cat([positions[:, :1], rearrange(grid, "1 d h w -> 1 (h w) d")], dim=1)


class Dinov2Network(nn.Module):
    """DINOv2 at `grid` × `grid` patches.

    With `timm_positions`, the position embeddings are resized as timm does it, and not as the official code does.
    """

    def __init__(self, source: str, grid: int, timm_positions: bool = False) -> None:
        super().__init__()
        weights, config = locate(source, "model.safetensors"), locate(source, "config.json")
        self.fingerprint, self.size = fingerprint(weights), PATCH_SIZE * grid
        try:
            if "dinov2" not in json.loads(config.read_bytes())["architecture"]:
                raise KeyError
            network = timm.create_model(
                f"local-dir:{config.parent}", pretrained=True, img_size=self.size, num_classes=0
            )
        except (KeyError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{source} is not a DINOv2 model in timm's format, such as timm/vit_base_patch14_dinov2.lvd142m"
            ) from error
        if not timm_positions and network.reg_token is None:  # With registers, the official code resizes as timm does.
            with safe_open(weights, "pt") as file, torch.no_grad():
                network.get_parameter("pos_embed").copy_(official_positions(file.get_tensor("pos_embed"), grid))
        self.network = network

    def class_token(self, images: Tensor) -> Tensor:
        """Return the class token of uint8 images, which are resized as in dgm-eval."""
        return self.network(normalised(images, self.size, IMAGENET_MEAN, IMAGENET_STD))

    def extract_patch_tokens(self, pixels: Tensor) -> Tensor:
        """Return the patch tokens after the final layer norm, (batch, grid², width), in row order.

        `pixels` must be normalized, and resized to `self.size`.
        """
        network = self.network
        return network.forward_features(pixels)[:, network.num_prefix_tokens :]  # type: ignore[operator]
