"""The rows of the benchmark: what is set against what."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from icfg.datasets.manifest import Dataset
from icfg.diffusion import Guidance
from icfg.experiments.benchmarks import ours, peer, stable_diffusion
from icfg.experiments.benchmarks.measure import Measurement, matrix_rate, measure
from icfg.experiments.benchmarks.workload import Workload
from icfg.experiments.operations import forward_operations, step_operations
from icfg.experiments.plans import markdown
from icfg.models.clip import ClipText
from icfg.models.registry import InputShapes
from icfg.runtime.files import write_text
from icfg.storage.records import Row
from icfg.training.preparation import open_features

SECOND_ORDER = Guidance(v=0.25)
MIDDLE = replace(SECOND_ORDER, second_order_interval=(0.2, 0.8))


class Contest(NamedTuple):
    """One of our measurements, with the baselines that it is compared with."""

    name: str
    mine: Measurement
    baselines: dict[str, Measurement]
    operations: int = 0  # Only the U-ViT's operations are counted.


def print_rows(workload: Workload, checkout: Path | None, sd: bool, out: Path | None) -> None:
    """Print the table as it is measured, and keep its rows in the JSON file `out`."""
    columns = ["", "seconds", "baseline", "its seconds", "speed-up", "peak GiB (baseline's)", "of the matrix rate"]
    print(f"{workload.title}\n\n{markdown(columns, [])}", end="")
    results = []
    for row in rows(workload, checkout, sd):
        results.append({**row, "device": workload.device_name, "quick": workload.quick})
        if out:
            write_text(out, json.dumps(results, indent=1) + "\n")
        line = "| {name} | {seconds:.3g} | {baseline} | {baseline_seconds:.3g} | {speedup:.2f}× |".format(**row)
        share = f"{row['matrix_share']:.0%}" if row["matrix_share"] else ""
        print(f"{line} {row['peak_gib']:.1f} ({row['baseline_peak_gib']:.1f}) | {share} |")
    print(f"\nA large matrix product ran at {results[0]['matrix_tflops']:.3g} TFLOP/s.")


def rows(workload: Workload, checkout: Path | None, sd: bool) -> Iterator[Row]:
    """Yield each row as soon as it is measured."""
    rate = measure(matrix_rate, workload).seconds
    for name, mine, baselines, operations in _stable_diffusion(workload) if sd else _uvit(workload, checkout):
        for baseline, theirs in baselines.items():
            yield {
                "name": name,
                "baseline": baseline,
                "speedup": theirs.seconds / mine.seconds,
                "seconds": mine.seconds,
                "baseline_seconds": theirs.seconds,
                "peak_gib": mine.peak_gib,
                "baseline_peak_gib": theirs.peak_gib,
                "matrix_share": operations / mine.seconds / rate or None,
                "matrix_tflops": rate / 1e12,
            }


def _uvit(workload: Workload, checkout: Path | None) -> Iterator[Contest]:
    def peers(job: Callable[..., float], *arguments: int) -> dict[str, Measurement]:
        who = "official U-ViT" if checkout else "our model run plainly"
        return {
            f"{who}, {how}": measure(job, workload, checkout, *arguments, tuned)
            for tuned, how in ((False, "as shipped"), (True, "tuned by hand"))
        }

    measure(Workload.make_stand_ins, workload)
    mine = measure(ours.preparation, workload)
    singly = {
        f"one image at a time, {word} r": measure(peer.preparation, workload, word == "with")
        for word in ("with", "without")
    }
    yield Contest("prepare one image, with r", mine, singly)

    channels, side, _ = Dataset(workload.folder / "data").manifest.latent_shape
    width = ClipText(workload.config().encoders.clip).width
    for size in workload.batch_sizes:
        baselines = peers(peer.training, size)
        for label, name, cache in (
            ("", "coco256_icfg", False),
            (", text cache", "coco256_icfg", True),
            (", fast recipe (other maths)", "coco256_fast", False),
        ):
            mine = measure(ours.training, workload, name, size, cache)
            config = workload.config(name)
            shapes = InputShapes(channels, side, config.model.text_tokens, width)
            stored = open_features(Dataset(workload.folder / "data"), config.data)
            features = {feature: arrays.shape for feature, arrays in stored.items()}
            operations = step_operations(config.model, config.loss, config.optimizer, size, shapes, features)
            yield Contest(f"train step, batch {size}{label}", mine, baselines, operations)

    steps, samples = workload.solver_steps, workload.samples
    image = 2 * steps * forward_operations(workload.config().model, InputShapes(channels, side, text_width=width))
    score, cfg = f"score {samples:,} samples, {steps} evaluations", measure(ours.evaluation, workload, Guidance())
    yield Contest(f"{score}, CFG", cfg, peers(peer.evaluation, samples), image * samples)
    mine = measure(ours.evaluation, workload, MIDDLE)
    yield Contest(f"{score}, second order in the middle 60%", mine, {"our CFG": cfg}, round(1.3 * image * samples))
    mine = measure(ours.one_prompt, workload)
    yield Contest(f"one prompt, warm, {steps} evaluations", mine, peers(peer.one_prompt), image)


def _stable_diffusion(workload: Workload) -> Iterator[Contest]:
    measure(stable_diffusion.make_stand_in, workload)
    for size in (1, 10) if workload.cuda else (1,):
        name, prompts = f"Stable Diffusion, batch {size}, {workload.solver_steps} steps", ["a red bus"] * size
        theirs = {"diffusers, CFG": measure(stable_diffusion.theirs, workload, prompts)}
        cfg = measure(stable_diffusion.ours, workload, prompts, Guidance())
        yield Contest(f"{name}, CFG", cfg, theirs)
        for label, guidance in (("second order", SECOND_ORDER), ("second order in the middle 60%", MIDDLE)):
            mine = measure(stable_diffusion.ours, workload, prompts, guidance)
            yield Contest(f"{name}, {label}", mine, theirs | {"our CFG": cfg})
