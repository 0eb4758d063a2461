"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised. Matrices of one shape are handled as one batch."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from icfg.runtime.errors import require

MOMENTUM = 0.95


def orthogonalise(matrices: Tensor) -> Tensor:
    """Take every singular value of a batch of matrices to about one, in five Newton–Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Muon:
    """Trains the matrices that a backbone names. Updates have the size of AdamW's, so one rate and decay serve both."""

    def __init__(self, weights: Mapping[str, Tensor], matrices: Mapping[str, int]) -> None:
        """`matrices` names some of the `weights`, each with the number of matrices that are stacked in it."""
        require(matrices, "optimizer.name is muon, but the backbone's muon_matrices names no matrix")
        self._groups: dict[tuple[int, int, int], list[Tensor]] = defaultdict(list)
        for name, parts in matrices.items():
            require(
                name in weights and weights[name].ndim == 2 and len(weights[name]) % parts == 0,
                f"muon_matrices names {name}, which is not a trainable matrix whose rows divide by {parts}",
            )
            rows, columns = weights[name].shape
            self._groups[rows, columns, parts].append(weights[name])
        self.momenta = {_name(key): torch.stack(group).detach().zero_() for key, group in self._groups.items()}

    @torch.no_grad()
    def step(self, lr: float, weight_decay: float, loss_scale: Tensor, skipped: Tensor) -> None:
        """Update the matrices from gradients that were multiplied by `loss_scale`. If `skipped` is 1, none changes."""
        taken = 1 - skipped
        for key, weights in self._groups.items():
            rows, columns, parts = key
            gradients = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            gradients = (gradients / loss_scale).where(taken > 0, 0)
            momentum = self.momenta[_name(key)].lerp_(gradients, taken * (1 - MOMENTUM))
            nesterov = gradients.lerp(momentum, MOMENTUM).view(parts * len(weights), rows // parts, columns)
            update = orthogonalise(nesterov).reshape(gradients.shape).float()
            update = update * (0.2 * max(rows // parts, columns) ** 0.5)  # This gives it the size of AdamW's.
            update = update.add_(torch.stack(weights), alpha=weight_decay).mul_(taken * lr)
            torch._foreach_sub_(weights, update.unbind())


def _name(key: tuple[int, int, int]) -> str:
    return "x".join(map(str, key))
