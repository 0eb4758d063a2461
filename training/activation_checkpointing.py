"""Checks that a backbone implements `train.activation_checkpointing`."""

import torch

from icfg.models.backbone import Backbone, clone_trainable
from icfg.runtime.errors import require
from icfg.runtime.seeding import seeded


def require_checkpointing_support(backbone: Backbone, device: torch.device) -> None:
    """Refuse a backbone that saves as much for the backward pass with activation checkpointing as without it."""
    probe = clone_trainable(backbone)  # A forward pass may update buffers.
    baseline_count = _count_saved_elements(probe, device)
    probe.enable_activation_checkpointing()
    require(
        _count_saved_elements(probe, device) < baseline_count,
        f"train.activation_checkpointing is true, but has no effect on {type(backbone).__name__}; call each block as "
        "self.run_block(block, *inputs), or set --train.activation_checkpointing false",
    )


def _count_saved_elements(backbone: Backbone, device: torch.device) -> int:
    """Count the tensor elements that autograd saves in a forward pass on two examples. The tensors are discarded."""
    shapes = backbone.shapes
    input_shapes = (2, *shapes.latent), (2,), (2, shapes.text_tokens, shapes.text_width)
    element_counts: list[int] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: element_counts.append(tensor.numel()), lambda _: _)
    with seeded(0), hooks:
        backbone(*(torch.ones(shape, device=device) for shape in input_shapes))
    return sum(element_counts)
