"""A process: the network predicts x₀, on a cosine schedule.

python train.py --plugins examples/clean_prediction.py --model.prediction clean --run_dir runs/clean
"""

import math
from dataclasses import dataclass

from torch import Tensor

from icfg.diffusion import PROCESSES, NoiseLevel, Process


@PROCESSES.register("clean")
@dataclass(frozen=True)
class CleanPrediction(Process):
    """Predicting the clean latent."""

    def alpha_sigma(self, t: Tensor) -> tuple[Tensor, Tensor]:
        angle = t * (math.pi / 2 / 1000)
        return angle.cos(), angle.sin()

    def target(self, x0: Tensor, noise: Tensor, level: NoiseLevel) -> Tensor:
        return x0
