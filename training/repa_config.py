"""The settings of representation alignment (REPA; Yu et al., 2025): a per-image feature, and a loss term."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from icfg.datasets.features import FEATURES, Feature
from icfg.runtime.errors import require
from icfg.runtime.nested import Settings
from icfg.runtime.sections import ModelName
from icfg.training.loss_config import LOSS_TERMS, LossContext, LossTermConfig

if TYPE_CHECKING:  # Settings load without torch.
    from icfg.training.repa import RepaLoss, Teacher


@FEATURES.register("dinov2", replaceable=True)
@dataclass(frozen=True)
class Dinov2Feature(Feature):
    """DINOv2's patch tokens, which are the targets of the loss term repa.

    Args:
        model: The teacher: a timm DINOv2 by hub name or folder.
        grid: Number of tokens along a side. It must equal the backbone's number of patches along a side.
        channels: Number of channels that are stored. A fixed random projection reduces a wider teacher to this many.
        preprocessing: How images and position embeddings are resized: as in REPA's published code, or as in dgm-eval.
            A run whose config.yaml lacks this setting was trained with dgm_eval, and keeps it.
    """

    model: ModelName = "timm/vit_base_patch14_dinov2.lvd142m"
    grid: int = 16
    channels: int = 192
    preprocessing: Literal["repa", "dgm_eval"] = "repa"

    @property
    def HARMLESS(self) -> tuple[str, ...]:
        """Omit dgm_eval from digests, so that features stored before `preprocessing` existed keep their fingerprint."""
        return ("preprocessing",) if self.preprocessing == "dgm_eval" else ()

    def __post_init__(self) -> None:
        require(1 <= self.grid <= 128, f"data.dinov2.grid must lie between 1 and 128, not {self.grid}")
        require(self.channels >= 2, f"data.dinov2.channels must be at least 2, not {self.channels}")

    def load(self) -> "Teacher":
        from icfg.training.repa import Teacher

        return Teacher(self)


def get_trained_preprocessing(stored_settings: Settings) -> Settings:
    """Return a config layer with the `preprocessing` of each DINOv2 feature in a run's stored settings."""
    data = stored_settings.get("data") or {}
    features = {
        name: {"preprocessing": data[name].get("preprocessing", "dgm_eval")}
        for name, feature_class in FEATURES.entries.items()
        if issubclass(feature_class, Dinov2Feature) and isinstance(data.get(name), dict)
    }
    return {"data": features} if features else {}


@LOSS_TERMS.register("repa", replaceable=True)
@dataclass(frozen=True)
class RepaConfig(LossTermConfig):
    """Aligning the middle block with DINOv2's view of the clean image.

    Args:
        weight: Factor of this term in the loss.
        last_step: The last step at which the term acts, or null for all steps.
        projector_width: Width of the two hidden layers of the MLP between the block and the teacher's tokens.
        feature: The per-image feature to align with. It must have one token for each patch.
    """

    weight: float = 0.5
    last_step: int | None = None
    projector_width: int = 1024
    feature: str = "dinov2"

    def __post_init__(self) -> None:
        require(0 < self.weight < math.inf, f"loss.repa.weight must be a positive number, not {self.weight}")
        require(self.last_step is None or self.last_step > 0, "loss.repa.last_step must be at least 1, or null")
        require(1 <= self.projector_width <= 16384, "loss.repa.projector_width must lie between 1 and 16384")

    def build(self, context: LossContext) -> "RepaLoss":
        from icfg.training.repa import RepaLoss

        return RepaLoss(self, context.hidden_width, context.feature_shape(self.feature)[-1])
