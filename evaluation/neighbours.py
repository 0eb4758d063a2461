"""Precision and recall (Kynkäänniemi et al., 2019), from the nearest neighbours of features, in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

ROWS_AT_ONCE = 512  # Distances are taken for this many rows at a time, so memory does not grow with their square.


def squared_distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """Yield the matrix of squared distances between two sets of features, some rows at a time."""
    column_norms = torch.linalg.vector_norm(columns, dim=1).square()
    for block in rows.split(ROWS_AT_ONCE):
        row_norms = torch.linalg.vector_norm(block, dim=1, keepdim=True).square()
        yield torch.addmm(column_norms, block, columns.T, alpha=-2).add_(row_norms).clamp_(min=0)


def share_within(queries: Tensor, support: Tensor, neighbours: int) -> float:
    """Return the share of `queries` that lie in the manifold of `support`.

    The manifold is a ball around each point of `support`, which reaches to its k-th nearest other point. Precision has
    the generated features as its queries, and recall has the real ones.
    """
    count = min(neighbours + 1, len(support))  # The nearest point of all is the point itself.
    blocks = squared_distances(support, support)
    squared_radii = torch.cat([block.topk(count, largest=False).values[:, -1] for block in blocks])
    # A repeated image lies exactly on a ball's edge. The margin keeps rounding from deciding whether it is inside.
    squared_radii += 1e-12 * torch.linalg.vector_norm(support, dim=1).square()
    inside = sum(int((block <= squared_radii).any(dim=1).sum()) for block in squared_distances(queries, support))
    return inside / len(queries)
