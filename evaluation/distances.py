"""Distances between two sets of features, in float64."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from icfg.evaluation.neighbours import squared_distances

Array = np.ndarray | Tensor
Solution = TypeVar("Solution")
CMMD_BANDWIDTH, CMMD_SCALE = 10, 1000


def _double(array: Array) -> Tensor:
    return array.detach().double() if isinstance(array, Tensor) else torch.from_numpy(np.array(array, np.float64))


def _moments(mean: Array, cov: Array) -> tuple[Tensor, Tensor]:
    mu, sigma = torch.atleast_1d(_double(mean)), torch.atleast_2d(_double(cov))
    if mu.ndim != 1 or sigma.shape != (len(mu), len(mu)):
        raise ValueError(f"a mean of shape {tuple(mu.shape)} does not go with a covariance of {tuple(sigma.shape)}")
    if not (mu.isfinite().all() and sigma.isfinite().all()):
        raise ValueError("the statistics are not finite")
    return mu.to(sigma.device), sigma


def _above_rounding(eigenvalues: Tensor) -> Tensor:
    """Mark the real eigenvalues.

    Few samples leave eigenvalues that are zero but for rounding. Their roots would add up to a visible error."""
    return eigenvalues > eigenvalues[-1:].clamp(min=0) * 16 * torch.finfo(eigenvalues.dtype).eps


def _solved(solver: Callable[[Tensor], Solution], matrix: Tensor) -> Solution:
    """Call `solver`, on the CPU if the GPU fails. cuSOLVER needs memory outside torch's, which training may hold."""
    try:
        return solver(matrix)
    except RuntimeError:
        if not matrix.is_cuda:
            raise
        return solver(matrix.cpu())


def frechet_distance_to(mean_b: Array, cov_b: Array) -> Callable[[Array, Array], float]:
    """Return `frechet_distance` with one side fixed. That side is factored once, on its own device."""
    mu_b, b = _moments(mean_b, cov_b)
    values, vectors = _solved(torch.linalg.eigh, b)
    kept = _above_rounding(values)
    # Σ_a Σ_b has the eigenvalues of the symmetric rootᵀ Σ_a root.
    root = (vectors[:, kept] * values[kept].sqrt()).to(b.device)

    def distance(mean_a: Array, cov_a: Array) -> float:
        mu_a, a = (x.to(b.device) for x in _moments(mean_a, cov_a))
        if a.shape != b.shape:
            raise ValueError(f"one side has {len(a)} features and the other {len(b)}")
        products = _solved(torch.linalg.eigvalsh, root.T @ a @ root)
        overlap = products[_above_rounding(products)].sqrt().sum()
        return max(0.0, float((mu_a - mu_b).square().sum() + a.trace() + b.trace() - 2 * overlap))

    return distance


def frechet_distance(mean_a: Array, cov_a: Array, mean_b: Array, cov_b: Array) -> float:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½), the squared Wasserstein distance of two Gaussians."""
    return frechet_distance_to(mean_b, cov_b)(mean_a, cov_a)


def kernel_distance(features_a: Array, features_b: Array) -> float:
    """KID: the unbiased squared MMD with the kernel (x·y/d + 1)³. It uses every pair, so it draws no subsets."""
    a = _double(features_a)
    b = _double(features_b).to(a.device)

    def kernel(products: Tensor) -> Tensor:
        return (products / a.shape[1] + 1) ** 3

    def total(x: Tensor, y: Tensor) -> float:
        return sum(float(kernel(rows @ y.T).sum()) for rows in x.split(1024))

    def within(x: Tensor) -> float:
        return (total(x, x) - float(kernel(x.square().sum(dim=1)).sum())) / (len(x) * (len(x) - 1))

    return within(a) + within(b) - 2 * total(a, b) / (len(a) * len(b))


def gaussian_mmd(features_a: Array, features_b: Array) -> float:
    """CMMD's distance: 1000 times the squared MMD with the kernel exp(−‖x − y‖² / 200).

    As in the official code, each set's mean includes the pairs of a point with itself.
    """
    a = _double(features_a)
    b = _double(features_b).to(a.device)

    def mean_kernel(x: Tensor, y: Tensor) -> float:
        total = sum(float(block.div_(-2 * CMMD_BANDWIDTH**2).exp_().sum()) for block in squared_distances(x, y))
        return total / (len(x) * len(y))

    return CMMD_SCALE * (mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b))
