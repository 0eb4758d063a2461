"""The settings of the U-ViT. They stand apart from the network, so that reading a config does not import torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from icfg.models.registry import BACKBONES, BackboneConfig, InputShapes
from icfg.runtime.errors import require
from icfg.runtime.type_checks import check_types

if TYPE_CHECKING:
    from torch import Tensor

    from icfg.models.backbone import Backbone
    from icfg.models.uvit import UViT

MAX_PARAMETERS = 5 * 10**9  # Every GPU holds the whole training state, and this many parameters take 120 GB.
MAX_DEPTH = 512


@BACKBONES.register("uvit")
@dataclass(frozen=True)
class UViTConfig(BackboneConfig):
    """The U-ViT. The defaults are U-ViT-S/2.

    Args:
        width: Number of channels of a token.
        depth: Number of blocks besides the middle one. Half of them come before it, and half after it.
        heads: Number of attention heads.
        patch_size: Side of a patch, in latent pixels.
        mlp_ratio: Hidden width of the MLPs, as a multiple of the width.
        qk_norm: Normalise queries and keys, which keeps attention stable at high learning rates.
        init: official draws matrices and position embeddings with deviation 0.02. scaled draws them with 0.6/√width
            and 0.5, and starts the final convolution as the identity.
        dropout: Probability of dropout on the outputs of each attention and each MLP, in training.
    """

    training_settings = ("init", "dropout")

    width: int = 512
    depth: int = 12
    heads: int = 8
    patch_size: int = 2
    mlp_ratio: float = 4.0
    qk_norm: bool = False
    init: Literal["official", "scaled"] = "official"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_types(self, "model")
        for name in ("width", "depth", "heads", "patch_size", "mlp_ratio"):
            require(0 < getattr(self, name) <= 16384, f"model.{name} must be above 0 and at most 16384")
        require(0 <= self.dropout < 1, f"model.dropout must lie in [0, 1), not {self.dropout}")
        require(self.depth % 2 == 0, f"model.depth must be even, not {self.depth}")
        require(self.depth <= MAX_DEPTH, f"model.depth must be at most {MAX_DEPTH}, not {self.depth}")
        require(
            self.width % 2 == 0 and self.width % self.heads == 0,
            "model.width must be even and a multiple of model.heads",
        )
        require(self.width * self.mlp_ratio >= 1, "model.mlp_ratio is too small: the MLPs would have no channel")
        require(
            self.estimated_parameters() <= MAX_PARAMETERS,
            f"model.width, model.depth and model.mlp_ratio give {self.estimated_parameters() / 1e9:,.1f} billion "
            f"parameters; the limit is {MAX_PARAMETERS // 10**9} billion",
        )

    def build(self, shapes: InputShapes) -> "UViT":
        from icfg.models.uvit import UViT

        return UViT(self, shapes)

    def load(self, shapes: InputShapes, weights: dict[str, "Tensor"]) -> "Backbone":
        if type(self).build is not UViTConfig.build:  # A plugin's subclass builds a network of its own.
            return super().load(shapes, weights)
        from icfg.models.uvit import UViT

        return UViT.from_weights(weights, self, shapes)

    def estimated_parameters(self) -> int:
        """Count the matrices of the blocks and long skips, which hold nearly all the weights of a large U-ViT."""
        blocks = (self.depth + 1) * (4 + 2 * self.mlp_ratio)
        return round((blocks + self.depth) * self.width**2)
