"""Measures the GPU table of docs/performance.md, in order of importance, until the time is up."""

import math
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from icfg.experiments.benchmarks import ours, peer
from icfg.experiments.benchmarks.measure import Measurement, measure
from icfg.experiments.benchmarks.suite import MIDDLE
from icfg.experiments.benchmarks.workload import Workload
from icfg.experiments.plans import markdown
from icfg.runtime.errors import UserError, describe, require
from icfg.runtime.files import write_text

PHOTOS = 4000  # The full benchmark prepares enough photos to trigger compilation, which takes minutes.
SAMPLES = 500  # Only this many samples are scored. The time for the full number is extrapolated.


class Targets:
    """Measures the GPU targets and writes them to `out` as a table.

    The table is written after every measurement, so a failure or the deadline loses only the later ones.
    """

    def __init__(self, workload: Workload, checkout: Path | None, out: Path, seconds: float) -> None:
        self._workload = replace(workload, photos=min(workload.photos, PHOTOS), times_compiling=False)
        self._checkout = checkout
        self._out = out
        self._samples = min(workload.samples, SAMPLES)
        self._deadline = time.monotonic() + seconds
        self._results: dict[str, Measurement] = {}
        self._failures: dict[str, str] = {}
        self._crashes: list[str] = []

    def measure_all(self) -> None:
        """Take the measurements and print the table. Then raise an error if any of them crashed."""
        checkout = self._checkout
        sizes = self._workload.batch_sizes
        # The first measurements create the data and the run that the later ones use.
        self._measure("stand-ins", Workload.make_stand_ins)
        self._measure("preparation", ours.preparation, needs="stand-ins")
        for size in sizes:
            self._measure(f"cached step {size}", ours.training, "coco256_icfg", size, True, needs="preparation")
            self._measure(f"peer step {size}", peer.training, checkout, size, False, needs="preparation")
        trained = f"cached step {sizes[-1]}"
        self._measure("score", ours.evaluation_from_part, self._samples, needs=trained)
        self._measure("peer score", peer.evaluation, checkout, self._samples, False, needs="preparation")
        self._measure("prompt", ours.one_prompt, needs=trained)
        self._measure("peer prompt", peer.one_prompt, checkout, False, needs="preparation")
        for size in sizes:
            self._measure(f"step {size}", ours.training, "coco256_icfg", size, False, needs="preparation")
        self._measure(f"tuned peer step {sizes[0]}", peer.training, checkout, sizes[0], True, needs="preparation")
        self._measure("second order", ours.cost_over_cfg, MIDDLE, needs=f"step {sizes[-1]}")
        print(f"\n{self._out.read_text(encoding='utf-8')}\nwrote {self._out}")
        require(not self._crashes, f"these measurements failed: {'; '.join(self._crashes)}")

    def _measure(self, name: str, function: Callable[..., float | None], *arguments: Any, needs: str = "") -> None:
        """Take one measurement and rewrite the table. Skip it if the measurement called `needs` has failed."""
        seconds_left = self._deadline - time.monotonic()
        if needs in self._failures:
            self._failures[name] = self._failures[needs]
        elif seconds_left < 1:
            self._failures[name] = "out of time"
        else:
            print(f"measuring {name}, with {seconds_left:.0f} s left")
            try:
                self._results[name] = measure(function, self._workload, *arguments, limit=math.ceil(seconds_left))
            except torch.OutOfMemoryError:
                self._failures[name] = "out of memory"
            except (BrokenProcessPool, RuntimeError, UserError, OSError) as error:
                if time.monotonic() >= self._deadline:
                    self._failures[name] = "out of time"
                else:
                    self._failures[name] = "failed"
                    self._crashes.append(f"{name} ({describe(error)[:200]})")
        table = markdown(["task", "measured"], self._rows())
        write_text(self._out, f"{self._workload.title}\n\n{table}")

    def _cell(self, name: str, format_result: Callable[[Measurement], str], *peer_names: str) -> str:
        """Format a result, with its speed relative to each measured peer. Or say why there is no result."""
        if name not in self._results:
            return f"not measured ({self._failures[name]})" if name in self._failures else "not measured"
        result = self._results[name]
        text = format_result(result)
        for peer_name in peer_names:
            if theirs := self._results.get(peer_name):
                baseline = "the official code" if self._checkout else "our model run plainly"
                how = " tuned by hand" if peer_name.startswith("tuned") else ""
                text += f", {theirs.seconds / result.seconds:.2f}× as fast as {baseline}{how} ({theirs.seconds:.3g} s)"
        return text

    def _rows(self) -> list[list[str]]:
        workload = self._workload
        steps = [
            [
                f"training step, batch {size}, {label}",
                self._cell(f"{name} {size}", _format_step, f"peer step {size}", f"tuned peer step {size}"),
            ]
            for name, label in (("cached step", "with the text cache"), ("step", "with CLIP in the step"))
            for size in workload.batch_sizes
        ]
        metric = "a score" if workload.quick else "FID"
        evaluations = f"{workload.solver_steps} evaluations"
        return [
            *steps,
            [
                f"{metric} on {workload.samples:,} samples, {evaluations}, CFG",
                self._cell(
                    "score", lambda score: f"{score.seconds:.3g} s, extrapolated from {self._samples:,}", "peer score"
                ),
            ],
            [
                "the same with the second order in the middle 60% of the steps",
                self._cell("second order", lambda ratio: f"{ratio.seconds:.2f}×, on one batch"),
            ],
            [
                f"preparation of {workload.photos:,} photos, with `r`",
                self._cell("preparation", lambda per_image: f"{1 / per_image.seconds:.0f} images/s, loading included"),
            ],
            [
                f"one prompt, warm, {evaluations}",
                self._cell("prompt", lambda prompt: f"{prompt.seconds:.3g} s", "peer prompt"),
            ],
        ]


def _format_step(step: Measurement) -> str:
    return f"{1000 * step.seconds:.1f} ms, {step.peak_gib:.1f} GiB"
