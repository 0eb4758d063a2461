"""A metric: coverage (Naeem et al., 2020), the share of real images that have a generated one close by.

    python train.py --plugins examples/coverage_metric.py --evaluation.metrics '[coverage,fd_pixels]' \
        --evaluation.coverage.neighbours 3 --run_dir runs/coverage
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from icfg.evaluation import METRICS, Extractor, Metric, MetricContext, Reference


def thumbnails(images: Tensor, prompts: Sequence[str]) -> Tensor:
    return F.adaptive_avg_pool2d(images / 255, 8).flatten(1)


@METRICS.register("coverage")
@dataclass(frozen=True)
class Coverage(Metric):
    """Coverage, on 8×8 thumbnails.

    Args:
        neighbours: An image is close if it is nearer than this many of the other real images.
    """

    label = "coverage"
    lower_is_better = False
    needs_reference = True

    neighbours: int = 5

    def load(self, context: MetricContext) -> Extractor:
        return thumbnails

    def reduce(self, values: Tensor, reference: Reference) -> float:
        real = reference.features
        radii = torch.cdist(real, real).kthvalue(self.neighbours + 1, dim=1).values  # The nearest is the image itself.
        nearest_generated = torch.cdist(real, values).amin(dim=1)
        return float((nearest_generated < radii).double().mean())
