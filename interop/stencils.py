"""Applies a stencil to the tensors of diffusers, which come in pairs: one for the prompt, and one for the negative."""

from typing import Any

from torch import Tensor

from icfg.diffusion.cone import cone
from icfg.diffusion.guidance import Guidance, Stencil, weighted_sum

# The inputs that a scale acts on: the text states under their two names, SDXL's pooled text, and IP-Adapter's images.
EMBEDDINGS = {"encoder_hidden_states", "prompt_embeds", "text_embeds", "image_embeds"}


def input_at(scale: Any, name: str, positive: Any, negative: Any, nouns: Tensor | None = None) -> Any:
    """Return the network's input of this name at one scale. An input is a tensor, a list of tensors, or None.

    Only embeddings move along the cone. Any other input, such as SDXL's sizes, is the negative one at scale 0 as in
    CFG, and the positive one at every other scale.
    """
    if isinstance(positive, list):
        return [input_at(scale, name, *pair) for pair in zip(positive, negative, strict=True)]
    if positive is not None and name in EMBEDDINGS:
        return cone(positive, negative, scale, nouns).to(positive.dtype)
    return negative if scale == 0 else positive


def stencil_for(guidance: Guidance, progress: float | None, rescale: float) -> Stencil:
    """Return the stencil of a step. Rescaling needs the prediction at `beta`, even if its weight is zero."""
    stencil = guidance.stencil(progress)
    return {guidance.beta: 0.0} | stencil if rescale > 0 and len(stencil) > 1 else stencil


def combine(guidance: Guidance, stencil: Stencil, predictions: Tensor, rescale: float) -> Tensor:
    """Return the guided prediction from a batch with the predictions at each point. The arithmetic is in float32."""
    guided = weighted_sum(stencil, predictions.float())
    if rescale > 0 and len(stencil) > 1:
        from diffusers.guiders.guider_utils import rescale_noise_cfg

        conditional = predictions.chunk(len(stencil))[list(stencil).index(guidance.beta)]
        guided = rescale_noise_cfg(guided, conditional.float(), rescale)
    return guided.to(predictions.dtype)
