"""A per-image feature, and a loss that aligns a block with it. The built-in REPA works in the same way.

    python train.py --plugins examples/edge_alignment.py --data.features '[edges]' \
        --loss.terms '[denoising,alignment]' --run_dir runs/edges
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from icfg.datasets.features import FEATURES, Feature
from icfg.training import LOSS_TERMS, LossContext, LossInputs, LossTerm, LossTermConfig


@FEATURES.register("edges")
@dataclass(frozen=True)
class Edges(Feature):
    """The strength of the edges in each cell of a grid, for each colour.

    Args:
        grid: Number of cells along a side. It must equal the backbone's number of patches along a side.
    """

    grid: int = 6

    def load(self) -> Callable[[Tensor], Tensor]:
        return self.extract

    def extract(self, images: Tensor) -> Tensor:
        pixels = images / 255
        edges = (pixels - F.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)).abs()
        return rearrange(F.adaptive_avg_pool2d(edges, self.grid), "b c h w -> b (h w) c")


@LOSS_TERMS.register("alignment")
@dataclass(frozen=True)
class AlignmentConfig(LossTermConfig):
    """Predicting the edges of the clean image from the middle block.

    Args:
        weight: Factor of this term in the loss.
        last_step: The last step at which the term acts.
    """

    weight: float = 0.5
    last_step: int = 100_000

    def build(self, context: LossContext) -> LossTerm:
        return Alignment(self, context.hidden_width, context.feature_shape("edges")[-1])


class Alignment(LossTerm):
    """The squared error of a linear projection of each patch."""

    def __init__(self, config: AlignmentConfig, hidden_width: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        self.projector = nn.Linear(hidden_width, feature_width)

    def forward(self, inputs: LossInputs) -> Tensor:
        middle = inputs.hidden_states[len(inputs.hidden_states) // 2]
        error = (self.projector(middle).float() - inputs.features["edges"]).square().mean(dim=(1, 2))
        acts = inputs.step <= self.config.last_step  # An `if` on a tensor would make the host wait for the GPU.
        return self.config.weight * acts * error
