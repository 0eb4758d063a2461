"""A policy: β = (r̄/r)^k. It is Algorithm 1 at k = 1, plain CFG training at k = 0, and `proportional` at k = −1.

python train.py --plugins examples/power_policy.py --policy.name power --policy.exponent 2 --run_dir runs/power
"""

from dataclasses import dataclass

from torch import Tensor

from icfg.diffusion import POLICIES, Policy


@POLICIES.register("power")
@dataclass(frozen=True)
class PowerPolicy(Policy):
    """Algorithm 1's scale, raised to a power.

    Args:
        exponent: The power k.
    """

    exponent: float = 2.0

    def beta(self, r: Tensor, r_mean: float) -> Tensor:
        return (r_mean / r) ** self.exponent
