"""The base class of loss terms, what they are given, and the denoising loss."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from icfg.diffusion.process import NoiseLevel


class LossInputs(NamedTuple):
    """All that is known of a micro-batch of b examples after the backbone has run."""

    x0: Tensor  # The clean latents, (b, channels, size, size).
    noise: Tensor
    level: NoiseLevel  # Their t, α and σ.
    x_t: Tensor
    text_states: Tensor  # The conditions, scaled by β, (b, text tokens, text width).
    r: Tensor  # The similarity of each image and its caption, (b,).
    beta: Tensor  # The scale of each condition, (b,). It is 0 for a dropped caption.
    features: dict[str, Tensor]  # The per-image features of `data.features`, in float16.
    step: Tensor  # The number of this step. It is a tensor, so that compiled code need not be compiled again.
    target: Tensor
    output: Tensor  # The backbone's prediction of the target.
    hidden_states: list[Tensor]  # The output of each block, (b, patches, hidden width).
    backbone: Callable[[Tensor, Tensor, Tensor], Tensor]  # For a term that needs another prediction.


class LossTerm(nn.Module):
    """One term of the loss. Its parameters are trained and resumed, but sampling never loads them."""

    reads_hidden_states = True

    def forward(self, inputs: LossInputs) -> Tensor | dict[str, Tensor]:
        """Return the weighted loss of each example, (b,), or its mean.

        To log more, return a dictionary with the loss under "loss", and each statistic under its own name.
        """
        raise NotImplementedError


class DenoisingLoss(LossTerm):
    """Line 9 of Algorithm 1: the mean squared error of the prediction."""

    reads_hidden_states = False

    def forward(self, inputs: LossInputs) -> Tensor:
        return (inputs.output - inputs.target).square().mean(dim=(1, 2, 3))
