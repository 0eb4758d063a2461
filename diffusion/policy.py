"""Lines 4 and 5 of Algorithm 1: the scale β at which each caption is shown in training."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Protocol

from icfg.diffusion.guidance import Guidance
from icfg.runtime.errors import require
from icfg.runtime.registry import Registry
from icfg.runtime.sections import Section, choice

if TYPE_CHECKING:  # Settings load without torch.
    from torch import Tensor


class Policy(Protocol):
    """Turns the similarity r of an image and its caption into the scale β of the condition."""

    takes_numpy: ClassVar[bool] = False  # Whether `beta` also works on NumPy arrays. Reports then need no torch.
    # The value of a null `guidance.v`, unless w is 0. Its sign says which way along β the matches get better.
    default_v: ClassVar[float] = 0.0

    @abstractmethod
    def beta(self, r: "Tensor", r_mean: float) -> "Tensor":
        """Return β for each pair of a batch. `r` is positive. Bounds and caption dropout are applied afterwards."""


POLICIES: Registry[Policy] = Registry(Policy)


@POLICIES.register("icfg")
@dataclass(frozen=True)
class IcfgPolicy(Policy):
    """Algorithm 1 as printed: a better match gets a shorter condition."""

    takes_numpy = True
    default_v = -0.25

    def beta(self, r: "Tensor", r_mean: float) -> "Tensor":
        return r_mean / r


@POLICIES.register("cfg")
@dataclass(frozen=True)
class CfgPolicy(Policy):
    """Plain training: every caption is shown at β = 1."""

    takes_numpy = True

    def beta(self, r: "Tensor", r_mean: float) -> "Tensor":
        return 0 * r + 1


@POLICIES.register("proportional")
@dataclass(frozen=True)
class ProportionalPolicy(Policy):
    """A better match gets a longer condition, as Assumption 3.1 suggests."""

    takes_numpy = True
    default_v = 0.75

    def beta(self, r: "Tensor", r_mean: float) -> "Tensor":
        return r / r_mean


def advice_against(guidance: Guidance, policy_name: str) -> str | None:
    """Return one line if the guidance leads towards poorer matches after training with this policy."""
    policy = POLICIES.entries.get(policy_name)
    if policy is None or not policy.default_v:
        return None
    better, side = (1, "above") if policy.default_v > 0 else (-1, "below")
    if guidance.strengths()[0] * better < 0:
        remedy = f"a guidance.v {side} 0, such as {policy.default_v},"
    elif (guidance.beta - 1) * better < 0:
        remedy = f"a guidance.beta {side} 1"
    elif guidance.away_from and (guidance.beta - guidance.away_from) * guidance.w * better < 0:
        remedy = f"a guidance.beta {side} guidance.away_from"
    else:
        return None
    return f"after the policy {policy_name}, this guidance leads towards poorer matches; {remedy} leads to better ones"


@dataclass(frozen=True)
class PolicyConfig(Section):
    """How the similarity r of an image and its caption scales the condition.

    Args:
        name: The rule that gives β. icfg is β = r̄/r (Algorithm 1), cfg is β = 1, and proportional is β = r/r̄.
        p_uncond: Probability that a caption is dropped, which sets β to 0.
        bounds: Smallest and largest β of a caption that is not dropped.
    """

    NAME = "policy"

    name: str = choice(POLICIES, "icfg")
    p_uncond: float = 0.1
    bounds: tuple[float, float] = (0.25, 2.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.p_uncond <= 1, f"policy.p_uncond must lie in [0, 1], not {self.p_uncond}")
        low, high = self.bounds
        require(0 < low <= 1 <= high < float("inf"), f"policy.bounds must have 0 < low ≤ 1 ≤ high, not {low}, {high}")

    @cached_property
    def rule(self) -> Policy:
        return self.entry("name")

    def scales(self, r: "Tensor", r_mean: float, uniform: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Return β for each pair, and whether a bound changed it. `uniform` holds draws from [0, 1)."""
        r = r.clip(min=1e-6)  # A negative r is the worst of matches. It must not flip the condition.
        unbounded = self.rule.beta(r, r_mean)
        require(getattr(unbounded, "shape", None) == r.shape, f"the policy {self.name} must return one β for each pair")
        beta = unbounded.clip(*self.bounds)
        shown = uniform >= self.p_uncond
        return beta * shown, (beta != unbounded) & shown
