"""Guidance as a stencil: scales β_i with weights a_i that sum to one, and ε̄ = Σ a_i ε(z, β_i)."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from icfg.runtime.errors import require
from icfg.runtime.texts import MAX_CHARACTERS
from icfg.runtime.type_checks import check_types

if TYPE_CHECKING:  # Settings load without torch.
    from torch import Tensor

MAX_ORDER = 8
FP16_AMPLIFICATION = 32  # The largest `amplification` of a stencil that runs in fp16. The paper's tables reach 18.


class Earlier(NamedTuple):
    """A point of a stencil at which the earlier checkpoint of autoguidance predicts, and not the model itself."""

    scale: float


Point = float | Earlier
Stencil = dict[Point, float]  # Any `Earlier` point comes last.
Predict = Callable[["Tensor", "Tensor", tuple[Point, ...]], "Tensor"]


@dataclass(frozen=True)
class Guidance:
    """Guidance.

    It covers CFG (v = 0), second-order ICFG (Algorithms 2 and 3), higher orders, pure inner guidance (w = 0),
    guidance from a poor match to a good one, and autoguidance.

    Args:
        w: Strength of first-order guidance. The usual "guidance scale" is w + 1.
        v: Strength of Algorithm 3's second-order term. With null, it is the default of the policy that trained the
            weights, or 0 if w is 0. A training config that does not set it has null.
        m: The third scale, from which the second-order term is estimated.
        higher_m: One more scale for each order of Equation 13 above the second.
        higher_v: One strength for each scale in higher_m.
        strict: Give order k the strength w^k, as in Equation 13. At the second order this is Algorithm 2.
        newton: Use Newton's strengths, which extend the polynomial through all the scales to 1 + w.
        beta: Inner scale. The prompt's condition is taken at this scale before w and v act.
        space: The tokens that a scale acts on: all of them, or only those of nouns.
        words: Words or phrases to scale in the nouns space, in place of those that the tagger finds.
        negative: A negative prompt. It replaces the empty one as the cone's vertex, so guidance leads away from it.
        interval: The part of the steps, from 0 (noise) to 1 (image), in which any guidance acts.
        second_order_interval: The part of the steps in which orders above the first act. Table 5 has [0.2, 0.8].
        away_from: The scale that w leads away from, such as one that stands for a poor match. With null, it is 0 as in
            CFG, or beta in autoguidance.
        earlier_step: Autoguidance: w leads away from the prediction of this earlier checkpoint of the same run.
        earlier_weights: The weights of that checkpoint: ema, model, or a post-hoc EMA such as ema-0.07. With null, they
            are ema, or model while the EMA is still largely its initial value.
    """

    w: float = 1.0
    v: float | None = 0.0
    m: float = 1.1
    higher_m: tuple[float, ...] = ()
    higher_v: tuple[float, ...] = ()
    strict: bool = False
    newton: bool = False
    beta: float = 1.0
    space: Literal["all", "nouns"] = "all"
    words: tuple[str, ...] = ()
    negative: str = ""
    interval: tuple[float, float] = (0.0, 1.0)
    second_order_interval: tuple[float, float] = (0.0, 1.0)
    away_from: float | None = None
    earlier_step: int | None = None
    earlier_weights: str | None = None

    def __post_init__(self) -> None:
        check_types(self, "guidance")
        numbers = {name: [getattr(self, name) or 0] for name in ("w", "v", "m", "beta")}
        for name, values in {**numbers, "higher_m": self.higher_m, "higher_v": self.higher_v}.items():
            require(all(abs(value) <= 1e9 for value in values), f"guidance.{name} must be finite, and within ±1e9")
        for name in ("interval", "second_order_interval"):
            start, end = getattr(self, name)
            require(0 <= start <= end <= 1, f"guidance.{name} must have 0 ≤ start ≤ end ≤ 1, not {start}, {end}")
        require(self.m > 0 and self.m != 1, f"guidance.m must be above 0 and other than 1, not {self.m}")
        require(self.beta >= 0, f"guidance.beta must not be negative, not {self.beta}")
        require(0 <= (self.away_from or 0) <= 1e9, f"guidance.away_from must lie in [0, 1e9], not {self.away_from}")
        require(self.earlier_step is None or self.earlier_step > 0, "guidance.earlier_step must be at least 1, or null")
        require(
            self.earlier_weights is None or self.earlier_step is not None,
            f"guidance.earlier_weights is {self.earlier_weights!r}, which requires guidance.earlier_step",
        )
        scales = self.scales()
        require(len(scales) <= MAX_ORDER + 1, f"guidance.higher_m may raise the order to {MAX_ORDER} at most")
        require(
            min(scales) >= 0 and len(set(scales)) == len(scales),
            "guidance.higher_m must be above 0, and differ from 1, from guidance.m and from each other",
        )
        require(not (self.strict and self.newton), "guidance.strict and guidance.newton exclude each other")
        if self.strict or self.newton:
            rule = "strict" if self.strict else "newton"
            require(not (self.v or self.higher_v), f"guidance.{rule} sets the strengths, so leave out v and higher_v")
        else:
            require(
                len(self.higher_v) == len(self.higher_m),
                "guidance.higher_m and guidance.higher_v must be equally long, unless strict or newton is set",
            )
        require(len(self.negative) <= MAX_CHARACTERS, f"guidance.negative may have {MAX_CHARACTERS:,} characters")
        require(all(word.strip() for word in self.words), "guidance.words must be a list of words, none of them blank")
        require(self.space == "nouns" or not self.words, "guidance.words needs guidance.space to be nouns")

    def resolve(self, default_v: float) -> "Guidance":
        """Return a copy in which a null `v` is replaced by its value for weights that have this `default_v`."""
        return replace(self, v=resolve_v(self.v, self.w, 0.0 if self.strict or self.newton else default_v))

    def scales(self) -> tuple[float, ...]:
        """Return the n + 1 scales of order n. The term of order k is the divided difference over the first k + 1."""
        return (1.0, 0.0, self.m, *self.higher_m)

    def strengths(self) -> list[float]:
        """Return the factors of the divided differences of orders 2 to n."""
        scales = self.scales()
        if self.strict:
            return [self.w**k for k in range(2, len(scales))]
        if self.newton:
            return [math.prod(1 + self.w - scale for scale in scales[:k]) for k in range(2, len(scales))]
        return [self.v or 0.0, *self.higher_v]

    def stencil(self, progress: float | None = None) -> Stencil:
        """Return {scale: weight} when the share `progress` of the steps is done. With None, every term acts."""

        def acts(interval: tuple[float, float]) -> bool:
            return progress is None or interval[0] <= progress < interval[1]

        if not acts(self.interval):
            return {1.0: 1.0}
        w, m = self.w, self.m
        v, *higher_v = self.strengths()
        terms: list[tuple[float, float]] = []
        if acts(self.second_order_interval):
            k = v / (m * (1 - m))
            terms += [(0.0, k * (1 - m)), (1.0, k * m), (m, -k)]  # v ((1 − m) ε(0) + m ε(c) − ε(mc)) / (m (1 − m))
            for order, v_k in enumerate(higher_v, 3):
                scales = self.scales()[: order + 1]
                difference = divided_difference(scales)
                terms += [(scale, v_k * difference[scale]) for scale in scales]
        weights: Stencil = defaultdict(float)
        weights[self.beta] += 1 + w  # In CFG, these two lines are ε(c) + w (ε(c) − ε(0)).
        weights[self._negative_point()] -= w
        for scale, weight in terms:
            weights[scale * self.beta] += weight
        points = sorted(weights, key=lambda point: math.inf if isinstance(point, Earlier) else point)
        return {point: weights[point] for point in points if abs(weights[point]) > 1e-12}

    def _negative_point(self) -> Point:
        """Return the point that the first-order term leads away from."""
        if self.earlier_step is None:
            return self.away_from or 0.0
        return Earlier(self.beta if self.away_from is None else self.away_from)


def resolve_v(v: float | None, w: float, default_v: float) -> float:
    """Return `v` if it is stated. Otherwise return `default_v`, or 0 at w = 0, which must be unguided."""
    if v is not None:
        return v
    return default_v if w else 0.0


def divided_difference(scales: Sequence[float]) -> Stencil:
    """Return the weights of ε[β_0, …, β_k], which estimates Equation 13's k-th derivative over k!."""
    return {scale: math.prod(1 / (scale - other) for other in scales if other != scale) for scale in scales}


def amplification(stencil: Stencil) -> float:
    """Return Σ|a_i|, the factor by which the stencil can enlarge the rounding errors of the predictions."""
    return sum(map(abs, stencil.values()))


def guide(predict: Predict, stencil: Stencil, z: "Tensor", t: "Tensor") -> "Tensor":
    """Return ε̄ from one call of `predict(z, t, points)`, which gets a copy of the batch for each point."""
    copies = len(stencil)
    tiled = z.tile(copies, *[1] * (z.ndim - 1))
    return weighted_sum(stencil, predict(tiled, t.tile(copies), tuple(stencil)).to(z.dtype))


def weighted_sum(stencil: Stencil, predictions: "Tensor") -> "Tensor":
    """Return ε̄ from a batch that holds the predictions at each point, one point after another."""
    pairs = zip(stencil.values(), predictions.chunk(len(stencil)), strict=True)
    terms = [weight * epsilon for weight, epsilon in pairs]
    return sum(terms[1:], start=terms[0])
