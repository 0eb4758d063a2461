"""The base class of the networks that are trained."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from icfg.models.registry import InputShapes
from icfg.runtime.errors import UserError

Module = TypeVar("Module", bound=nn.Module)


class Backbone(nn.Module):
    """A network from noisy latents, times and text states to the process's target. Only `forward` must be written."""

    hidden_width: int  # The width of the hidden states, for a backbone that gives them.

    def __init__(self, shapes: InputShapes) -> None:
        super().__init__()
        self.shapes = shapes
        self.activation_checkpointing = False

    def forward(self, x: Tensor, t: Tensor, text_states: Tensor, hidden_states: list[Tensor] | None = None) -> Tensor:
        """Return the prediction, shaped like `x`.

        Args:
            x: The noisy latents, (batch, channels, size, size).
            t: Their times, (batch,), from 0 (the image) to 1000 (noise).
            text_states: The conditions, (batch, text tokens, text width).
            hidden_states: If a loss term asks for them, an empty list. Append each block's output to it, as
                (batch, patches, hidden width) with the patches in row order.
        """
        raise NotImplementedError

    def gives_hidden_states(self) -> bool:
        """Tell whether the backbone sets `hidden_width`, and its `forward` takes `hidden_states`."""
        try:
            inspect.signature(self.forward).bind("x", "t", "text_states", "hidden_states")
        except TypeError:
            return False
        return hasattr(self, "hidden_width")

    def muon_matrices(self) -> dict[str, int]:
        """Name the parameters that Muon takes. Each comes with the number of matrices stacked in it: 3 for a QKV."""
        raise UserError(f"optimizer.name must be adamw, because {type(self).__name__} does not define muon_matrices")

    def run_block(self, block: nn.Module, *inputs: Any) -> Any:
        """Call a block. With `train.activation_checkpointing`, it is recomputed in the backward pass."""
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def enable_activation_checkpointing(self) -> None:
        """Turn on checkpointing in `run_block`. A backbone that checkpoints in another way overrides this."""
        self.activation_checkpointing = True

    def frozen_matrices(self) -> Iterable[nn.Parameter]:
        """Return the frozen weights that may be kept in fp16 on a GPU."""
        return ()

    def scheduler_options(self) -> Mapping[str, object]:
        """Return a pretrained model's solver settings, under the names that diffusers' schedulers give them."""
        return {}


def clone_trainable(network: Module) -> Module:
    """Copy a network. The copy has its own trainable weights, and shares the frozen ones."""
    frozen = {id(weight): weight for weight in network.parameters() if not weight.requires_grad}
    return copy.deepcopy(network, memo=frozen)
