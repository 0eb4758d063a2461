"""Noticing a loss that jumps. Its gradient may be finite, so nothing else would tell of it."""

from collections.abc import Iterable
from contextlib import suppress

from icfg.runtime.errors import warn_for_all
from icfg.storage.records import Row

JUMP = 100  # A loss this many times the lowest running mean so far gets a warning.
QUIET_STEPS = 1000  # The steps that must pass between two warnings.


class LossWatch:
    """Looks at each step's own loss, because a row of the log averages a spike away.

    Of several terms it watches the first, since a sum with negative terms may pass through zero.
    """

    def __init__(self, first_term: str, logged: Iterable[Row]) -> None:
        """`logged` are the rows that the run's log has so far."""
        self._name = f"loss_{first_term}"
        losses = [loss for row in logged if (loss := row.get(self._name, row.get("loss")))]
        self._mean = self._lowest = min(losses, default=0.0)
        self._quiet_until = 0

    def add(self, step: int, report: dict[str, float]) -> None:
        loss = report.get(self._name, report["loss"])
        if self._lowest > 0 and loss >= JUMP * self._lowest and step >= self._quiet_until:
            self._quiet_until = step + QUIET_STEPS
            with suppress(OSError):  # A closed pipe must not end the run.
                warn_for_all(
                    f"the loss has jumped from {self._lowest:.3g} to {loss:.3g} by step {step:,}. If it stays high, "
                    "start from an earlier checkpoint with a lower optimizer.lr, or with optimizer.clip_norm"
                )
        self._mean = 0.9 * self._mean + 0.1 * loss if self._mean else loss
        self._lowest = min(self._lowest or self._mean, self._mean)
