"""The `sampler` section of the config."""

from dataclasses import dataclass
from typing import Literal

from icfg.diffusion.solvers import SOLVERS
from icfg.runtime.errors import require
from icfg.runtime.sections import Section, choice


@dataclass(frozen=True)
class SamplerConfig(Section):
    """How noise becomes an image.

    Args:
        solver: The solver. uvit is U-ViT's single-step third-order DPM-Solver++.
        steps: Number of solver steps. Each makes one guided prediction, or two with heun. pndm makes one more.
        precision: Precision of the networks. auto is fp16 on CUDA, unless the guidance would amplify its rounding too
            much, and fp32 elsewhere. bf16 is not offered, because it is too coarse for second-order guidance.
    """

    NAME = "sampler"

    solver: str = choice(SOLVERS, "uvit")
    steps: int = 50
    precision: Literal["auto", "fp16", "fp32"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.steps <= 999, f"sampler.steps must lie between 1 and 999, not {self.steps}")
        if self.solver in SOLVERS.entries:
            self.entry("solver").check_steps(self.steps)
