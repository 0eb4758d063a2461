"""Choose how many decimals a table's numbers get, and which of them are bold."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

MIN_DECIMALS = 2  # Papers publish FID with two.
MAX_DECIMALS = 10


@dataclass(frozen=True)
class Number:
    """A measured value in full, with the way in which it is shown. `deviation` is its spread over seeds."""

    value: float
    decimals: int
    deviation: float | None = None
    bold: bool = False

    @property
    def text(self) -> str:
        return f"{self.value:z,.{self.decimals}f}"

    @property
    def spread(self) -> str:
        return "" if self.deviation is None else f" ± {self.deviation:,.{self.decimals}f}"


def decimals_for(values: Iterable[float | None], significant: int = 3) -> int:
    """Return the decimals with which the smallest of the values keeps its significant digits.

    A value that is near zero by chance, as KID can be, counts as a hundredth of the median.
    """
    sizes = sorted(abs(value) for value in values if value and math.isfinite(value))
    if not sizes:
        return MIN_DECIMALS
    smallest = max(sizes[0], sizes[(len(sizes) - 1) // 2] / 100)
    return min(MAX_DECIMALS, max(MIN_DECIMALS, significant - 1 - math.floor(math.log10(smallest))))


def even(values: Sequence[float | None], significant: int = 3) -> list[Number | None]:
    """Give all the values of a column the same number of decimals."""
    decimals = decimals_for(values, significant)
    return [None if value is None else Number(value, decimals) for value in values]


def with_best_in_bold(numbers: Sequence[Number], lower_is_better: bool) -> list[Number]:
    """Make the best number bold, and all that look the same. A number without a rival stays plain."""
    if len(numbers) < 2:
        return list(numbers)
    pick = min if lower_is_better else max
    best = pick(numbers, key=lambda number: number.value).text
    return [replace(number, bold=True) if number.text == best else number for number in numbers]
