"""The statistics of the steps: summed over the processes, averaged between rows of the log, and kept in checkpoints."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from icfg.runtime.errors import require

Report = dict[str, float]
REQUESTS = ("stop", "save")
_NOT_AVERAGED = ("skipped", "shown", "beta", "beta_squared", "bounded")


class Reports:
    """Adds up each step's statistics and requests over the processes, so that all of them decide alike.

    On CUDA a report is read one step late. The host then never waits for the step that it has just queued.
    """

    def __init__(self, device: torch.device) -> None:
        self.lag = 1 if device.type == "cuda" else 0
        self._names: list[str] = []
        self._pending: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()

    def send(self, statistics: dict[str, Tensor], stop: bool = False, save: bool = False) -> None:
        """Start the sum of a step's report. Every rank must call this."""
        self._names = self._names or list(statistics)
        require(list(statistics) == self._names, "every step must give the same statistics")
        requests = [statistics["loss"].new_full((), request) for request in (stop, save)]
        report = torch.stack([*statistics.values(), *requests])
        if dist.is_initialized():
            dist.all_reduce(report)
        on_host = report.to("cpu", non_blocking=True)
        self._pending.append((on_host, torch.cuda.current_stream().record_event() if report.is_cuda else None))

    def receive(self, everything: bool = False) -> Iterator[Report]:
        """Yield the reports that are due. With `everything`, wait for the newest too."""
        while len(self._pending) > (0 if everything else self.lag):
            report, arrival = self._pending.popleft()
            if arrival is not None:
                arrival.synchronize()
            yield dict(zip([*self._names, *REQUESTS], report.tolist(), strict=True))


@dataclass
class Progress:
    """The counters of a run. A checkpoint holds them, so a resumed run logs the same rows as an unbroken one."""

    sums: dict[str, float] = field(default_factory=dict)  # Over the updates since the last row.
    updates: int = 0
    skipped: int = 0  # The steps since the last row whose gradient was not finite.
    skipped_in_a_row: int = 0
    seconds: float = 0.0  # The time spent in steps, over the whole run.
    device_seconds: float = 0.0

    def add(self, report: Report) -> None:
        if report["skipped"]:
            self.skipped += 1
            self.skipped_in_a_row += 1
            return
        self.updates += 1
        self.skipped_in_a_row = 0
        self.sums = {name: self.sums.get(name, 0.0) + value for name, value in report.items() if name not in REQUESTS}

    def take_row(self) -> dict[str, float | None]:
        """Return the means since the last row, and start anew. Those of β are over the captions that were shown."""
        sums = self.sums
        row: dict[str, float | None] = {"loss": None}
        for name, total in sums.items():
            if name not in _NOT_AVERAGED:
                row[name] = total / self.updates if math.isfinite(total) else None
        if shown := sums.get("shown"):
            mean = sums["beta"] / shown
            deviation = math.sqrt(max(0.0, sums["beta_squared"] / shown - mean**2))
            row |= {"beta_mean": mean, "beta_std": deviation, "beta_bounded": sums["bounded"] / shown}
        row |= {"skipped": self.skipped, "seconds": self.seconds, "device_hours": self.device_seconds / 3600}
        self.sums, self.updates, self.skipped = {}, 0, 0
        return row
