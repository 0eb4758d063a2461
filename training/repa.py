"""Representation alignment (REPA): the teacher, which runs in preparation, and the loss term."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icfg.models.images import IMAGENET_MEAN, IMAGENET_STD, normalised, normalize_channels
from icfg.runtime.errors import require
from icfg.runtime.precision import inference_precision
from icfg.training.loss_terms import LossInputs, LossTerm
from icfg.training.repa_config import Dinov2Feature, RepaConfig


class Teacher(nn.Module):
    """DINOv2's patch tokens, as unit vectors with at most `config.channels` channels.

    The projection to fewer channels has random signs, which keeps cosines to within about 1/√channels. It needs no fit
    to the data, and is the same on every machine.
    """

    projection: Tensor

    def __init__(self, config: Dinov2Feature) -> None:
        super().__init__()
        from icfg.models.dinov2 import Dinov2Network  # It imports timm, which training does without.

        self._matches_repa = config.preprocessing == "repa"
        self.dinov2 = Dinov2Network(config.model, config.grid, timm_positions=self._matches_repa)
        self.fingerprint = self.dinov2.fingerprint
        width = len(self.dinov2.network.get_parameter("norm.weight"))
        if config.channels < width:
            projection = np.where(np.random.default_rng(0).random((width, config.channels)) < 0.5, -1.0, 1.0)
        else:
            projection = np.eye(width)
        self.register_buffer("projection", torch.from_numpy(projection).float())

    def preprocess_images(self, images: Tensor) -> Tensor:
        """Normalize and resize uint8 images. REPA's resize has no antialiasing, rounding or clamping."""
        size = self.dinov2.size
        if self._matches_repa:
            return F.interpolate(normalize_channels(images, IMAGENET_MEAN, IMAGENET_STD), size, mode="bicubic")
        return normalised(images, size, IMAGENET_MEAN, IMAGENET_STD)

    def forward(self, images: Tensor) -> Tensor:
        with inference_precision(images.device):
            tokens = self.dinov2.extract_patch_tokens(self.preprocess_images(images))
        return F.normalize(tokens.float() @ self.projection, dim=-1)


class RepaLoss(LossTerm):
    """One minus the mean cosine between each projected patch of the middle block and the teacher's token for it."""

    def __init__(self, config: RepaConfig, hidden_width: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        width = config.projector_width
        self.projector = nn.Sequential(
            nn.Linear(hidden_width, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, feature_width),
        )

    def forward(self, inputs: LossInputs) -> dict[str, Tensor]:
        config = self.config
        middle, teacher = inputs.hidden_states[len(inputs.hidden_states) // 2], inputs.features[config.feature]
        require(
            teacher.ndim == 3 and teacher.shape[1] == middle.shape[1],
            f"repa needs a token for each of the backbone's {middle.shape[1]} patches, but the feature "
            f"{config.feature} has the shape {tuple(teacher.shape[1:])}; prepare it with another grid",
        )
        cosine = F.cosine_similarity(self.projector(middle).float(), teacher.float(), dim=-1).mean(dim=1)
        loss = config.weight * (1 - cosine)
        if config.last_step is not None:
            loss = loss * (inputs.step <= config.last_step)  # An `if` on a tensor would make the host wait for the GPU.
        return {"loss": loss, "cosine": cosine}
