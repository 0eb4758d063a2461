"""An auxiliary loss with parameters of its own: a small head must tell from a block's output how well the caption fits.

    python train.py --plugins examples/similarity_loss.py --loss.terms '[denoising,similarity]' \
        --loss.similarity.weight 0.5 --run_dir runs/similarity
"""

from dataclasses import dataclass

from torch import Tensor, nn

from icfg.training import LOSS_TERMS, LossContext, LossInputs, LossTerm, LossTermConfig


@LOSS_TERMS.register("similarity")
@dataclass(frozen=True)
class SimilarityLossConfig(LossTermConfig):
    """Predicting the similarity r from the hidden states.

    Args:
        weight: Factor of this term in the loss.
        block: Index of the block whose output the head reads.
    """

    weight: float = 0.1
    block: int = 1

    def build(self, context: LossContext) -> LossTerm:
        return SimilarityLoss(self, context.hidden_width)


class SimilarityLoss(LossTerm):
    """The squared error of a linear head on the mean of the patches."""

    def __init__(self, config: SimilarityLossConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))

    def forward(self, inputs: LossInputs) -> dict[str, Tensor]:
        pooled = inputs.hidden_states[self.config.block].mean(dim=1)
        error = self.head(pooled)[:, 0].float() - inputs.r
        shown = inputs.beta > 0  # Nothing can be told of a caption that was dropped.
        return {"loss": self.config.weight * shown * error.square(), "error": error.abs()}
