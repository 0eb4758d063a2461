"""Progress output for a log file, in which a bar cannot be redrawn."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from tqdm import tqdm

FIRST_LINE_SECONDS = 5  # A shorter stage prints nothing.
LINE_INTERVAL_SECONDS = 30


class ProgressLog(tqdm):
    """A disabled tqdm bar that instead prints a line to stdout periodically, and when it reaches its total."""

    def __init__(self, items: Iterable[Any] | None, label: str, **options: Any) -> None:
        super().__init__(items, disable=True, **options)
        self._label, self._initial_count = label, self.n
        self._start_time = monotonic()
        self._next_line_time = self._start_time + FIRST_LINE_SECONDS

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        now = monotonic()
        elapsed = now - self._start_time
        if now >= self._next_line_time or (self.n == self.total and elapsed >= FIRST_LINE_SECONDS):
            self._next_line_time = now + LINE_INTERVAL_SECONDS
            layout = "{desc}: {n_fmt}/{total_fmt}, {elapsed} elapsed, {remaining} left"
            line = self.format_meter(
                self.n, self.total or 0, elapsed, prefix=self._label, bar_format=layout, initial=self._initial_count
            )
            with suppress(OSError):  # A closed pipe or a full disk must not fail the stage that is reported.
                print(line, flush=True)
