"""The moving averages of the backbone's weights: an exponential one, and power-function ones for post-hoc EMA."""

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from icfg.models.backbone import Backbone, clone_trainable
from icfg.storage.checkpoint import Tensors
from icfg.storage.posthoc_ema import exponent
from icfg.training.sections import EmaConfig


class Ema:
    """A copy of a backbone that follows it. Weights are averaged, and buffers such as batch statistics are copied."""

    def __init__(self, config: EmaConfig, backbone: Backbone) -> None:
        self.config, self._backbone = config, backbone
        self.network = clone_trainable(backbone).eval()
        self._weights = [weight for weight in backbone.parameters() if weight.requires_grad]
        self._exponents = {width: exponent(width) for width in config.widths}
        self._power_averages = {width: [weight.detach().clone() for weight in self._weights] for width in config.widths}
        self._averages = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.network.requires_grad_(False)
        stored = backbone.state_dict().keys()
        self._buffer_names = [name for name, _ in backbone.named_buffers() if name in stored]

    @torch.no_grad()
    def update(self, step: int) -> None:
        get_ema_multi_avg_fn(self.config.rate_at(step))(self._averages, self._weights, step)
        for name in self._buffer_names:
            self.network.get_buffer(name).copy_(self._backbone.get_buffer(name))
        for width, averages in self._power_averages.items():
            rate = (1 - 1 / step) ** (self._exponents[width] + 1)
            get_ema_multi_avg_fn(rate)(averages, self._weights, step)

    def power_averages(self) -> Tensors:
        """Return the power-function averages, each tensor under WIDTH/NAME.

        The names are those of the backbone's `state_dict`, which may rename a weight, or list a tied one twice.
        """
        index_of = {weight.data_ptr(): index for index, weight in enumerate(self._weights)}
        return {
            f"{width}/{name}": averages[index_of[tensor.data_ptr()]]
            for width, averages in self._power_averages.items()
            for name, tensor in self._backbone.state_dict().items()
            if tensor.data_ptr() in index_of
        }

    def restore_power_averages(self, stored: Tensors) -> None:
        for key, average in self.power_averages().items():
            average.copy_(stored[key])
