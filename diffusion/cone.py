"""Defines the cone of conditions (Appendix D), which training and sampling both use."""

import torch
from torch import Tensor


def cone(c: Tensor, c0: Tensor, beta: Tensor | float, scaled: Tensor | None = None) -> Tensor:
    """Return the condition at scale β, which is c0 + β(c − c0), in float32.

    Args:
        c: The text states of the captions, with shape (batch, tokens, width).
        c0: The text states of the empty caption.
        beta: One scale for the whole batch, or a tensor with one scale for each caption.
        scaled: A mask of shape (batch, tokens) that marks the tokens that β acts on in the `nouns` space. The other
            tokens stay at c, except that β = 0 always gives c0 for every token.
    """
    weight = beta[:, None, None] if isinstance(beta, Tensor) else beta
    if scaled is not None:
        weight = torch.where(scaled[:, :, None] | (weight == 0), weight, 1.0).float()
    return c0.float().lerp(c.float(), weight)  # lerp is exact at β = 0 and β = 1.
