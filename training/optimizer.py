"""The update of the weights. Unscaling, clipping and skipping are decided on the device, so the host never waits."""

import torch
from torch import Tensor, nn

from icfg.storage.checkpoint import Tensors
from icfg.training.muon import Muon
from icfg.training.sections import OptimizerConfig

GROWTH_INTERVAL = 2000  # The good steps after which fp16's loss scale doubles.


class Optimizer:
    """Fused AdamW, with Muon for `muon_matrices` if they are given. An update with a non-finite gradient is skipped.

    GradScaler does the skipping in every precision. Without `scale_loss`, its scale is held at 1.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        weights: dict[str, nn.Parameter],
        muon_matrices: dict[str, int] | None,
        scale_loss: bool,
    ) -> None:
        self._config, self._weights, self._scale_loss = config, list(weights.values()), scale_loss
        self._muon = None if muon_matrices is None else Muon(weights, muon_matrices)
        self._adam_weights = {name: weight for name, weight in weights.items() if name not in (muon_matrices or {})}
        self._adam = torch.optim.AdamW(
            self._adam_weights.values(), config.lr, config.betas, weight_decay=config.weight_decay, fused=True
        )
        self._one = self._weights[0].new_ones(())
        self._scaler = torch.amp.GradScaler(
            self._one.device.type, init_scale=2.0**16 if scale_loss else 1.0, growth_interval=GROWTH_INTERVAL
        )

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply the loss by the loss scale. Call this before the backward pass."""
        return self._scaler.scale(loss)

    @torch.no_grad()
    def step(self, lr: float) -> tuple[Tensor, Tensor]:
        """Update the weights. Returns the gradient's norm, and 1 if that was not finite and the update was skipped."""
        config = self._config
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        loss_scale = self.scale(self._one)
        norm = nn.utils.get_total_norm(gradients) / loss_scale
        skipped = (~norm.isfinite()).float()
        if config.clip_norm is not None:
            torch._foreach_div_(gradients, (norm / config.clip_norm).clamp(min=1))
        self._make_adam_skip_unless_finite(norm)

        self._adam.param_groups[0]["lr"] = lr
        self._scaler.step(self._adam)
        if self._muon:
            self._muon.step(lr, config.weight_decay, loss_scale, skipped)
        if self._scale_loss:
            self._scaler.update()  # This halves or doubles the scale. The next line keeps it from falling below 1.
            self._scaler.update(new_scale=self.scale(self._one).clamp(min=1))
        else:
            self._scaler.update(new_scale=1.0)
        return norm, skipped

    def _make_adam_skip_unless_finite(self, norm: Tensor) -> None:
        """GradScaler checks only AdamW's gradients. So if the norm of all gradients overflowed, put a NaN in one."""
        gradient = next(weight.grad for weight in self._adam_weights.values() if weight.grad is not None)
        gradient.add_(0 * norm)  # This is 0 for a finite norm, and NaN for any other.

    def lower_loss_scale(self) -> None:
        self._scaler.update((self.scale(self._one) / 16).clamp(min=1).item())

    def state(self) -> Tensors:
        state = {}
        if self._scale_loss:
            scaler = self._scaler.state_dict()
            state["loss_scale"] = torch.tensor(float(scaler["scale"]))
            state["good_steps"] = torch.tensor(float(scaler["_growth_tracker"]))
        for name, weight in self._adam_weights.items():
            for key, value in self._adam.state.get(weight, {}).items():
                state[f"adamw/{name}/{key}"] = value
        if self._muon:
            state |= {f"muon/{key}": momentum for key, momentum in self._muon.momenta.items()}
        return state

    def restore(self, state: Tensors) -> None:
        adam = self._adam.state_dict()
        adam["state"] = {
            position: {key: state[f"adamw/{name}/{key}"].clone() for key in ("step", "exp_avg", "exp_avg_sq")}
            for position, name in enumerate(self._adam_weights)
            if f"adamw/{name}/step" in state  # A parameter that has never had a gradient has no state.
        }
        self._adam.load_state_dict(adam)
        if self._muon:
            for key, momentum in self._muon.momenta.items():
                momentum.copy_(state[f"muon/{key}"])
        if self._scale_loss and "loss_scale" in state:  # A run may move between GPUs with and without bf16.
            stored = {
                "scale": float(state["loss_scale"]),
                "_growth_tracker": int(state["good_steps"]) % GROWTH_INTERVAL,
            }
            self._scaler.load_state_dict(self._scaler.state_dict() | stored)
