"""The names by which a user chooses among a checkpoint's weights: `model`, `ema`, or `ema-WIDTH` as in `ema-0.07`."""

import re

from icfg.diffusion import Guidance
from icfg.runtime.errors import require

POWER_AVERAGES = "power_averages"  # The file of a checkpoint from which `ema-WIDTH` is made.
NARROWEST, WIDEST = 0.005, 0.28  # A plain mean over all steps has the width 0.289.


def posthoc_width(name: str, setting: str = "the weights") -> float | None:
    """Return the width that `ema-WIDTH` asks for, and None for stored weights. Refuses any other name."""
    if name in ("ema", "model"):
        return None
    number = re.fullmatch(r"ema-(0?\.[0-9]{1,10})", name)
    width = float(number[1]) if number else 0.0
    require(
        NARROWEST <= width <= WIDEST,
        f"{setting} must be model, ema, or ema-WIDTH with a width from {NARROWEST} to {WIDEST}, not {name!r}",
    )
    return width


def is_same_weights(name: str, other_name: str) -> bool:
    """Return whether two names select the same weights, as `ema-0.1` and `ema-.10` do."""
    return (posthoc_width(name) or name) == (posthoc_width(other_name) or other_name)


def validate_earlier_weights(guidance: Guidance) -> None:
    """Refuse a `guidance.earlier_weights` that is not the name of any weights."""
    if guidance.earlier_weights is not None:
        posthoc_width(guidance.earlier_weights, "guidance.earlier_weights")
