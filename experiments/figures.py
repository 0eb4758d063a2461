"""Figures 1, 3 and 4 of the paper, for any checkpoint. Each comes with a JSON file of its numbers and settings."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from icfg.diffusion import Guidance
from icfg.diffusion.guidance import Predict, Stencil, divided_difference, guide
from icfg.pipeline import Pipeline
from icfg.runtime.errors import require
from icfg.runtime.files import write_text
from icfg.runtime.nested import Settings
from icfg.runtime.plots import write_plot
from icfg.runtime.sections import require_used, stored_form, updated
from icfg.storage.grids import captioned_grid
from icfg.storage.locate import load_weights
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.records import Row


def load(checkpoint: str, weights: str | None, changes: Settings, places: Settings) -> tuple[Pipeline, Row]:
    """Load a pipeline with changes to its guidance and sampler. Also returns where it came from."""
    loaded = load_weights(checkpoint, weights).warn_of_early_ema()
    metadata = updated(loaded.checkpoint.metadata, changes).moved(places)
    require_used(changes, metadata)
    origin = {"checkpoint": checkpoint, "step": metadata.step, "weights": loaded.which}
    pipeline = Pipeline.from_loaded(loaded, metadata)
    return pipeline, origin | loaded.describe_decoder(pipeline.metadata)


def sampling_of(metadata: CheckpointMetadata) -> Row:
    """Return the guidance and the sampler, as a figure's JSON file holds them."""
    return {"guidance": stored_form(metadata.resolved_guidance), "sampler": stored_form(metadata.sampler)}


def trajectory_norms(pipeline: Pipeline, prompt: str, seed: int, guidance: Guidance) -> Row:
    """Measure the norms of the predictions, and of each order before its strength, along a guided trajectory."""
    require(guidance.beta > 0, "guidance.beta must be above 0, or the predictions do not differ")
    scales = [guidance.beta * scale for scale in guidance.scales()]
    stencils: dict[str, Stencil] = {"conditional": {scales[0]: 1.0}, "unconditional": {0.0: 1.0}}
    for k in range(1, len(scales)):
        weights = divided_difference(guidance.scales()[: k + 1]).values()
        stencils[f"order {k}" if k > 1 else "difference"] = dict(zip(scales, weights, strict=False))
    times: list[float] = []
    norms: dict[str, list[float]] = {name: [] for name in stencils}

    def observe(epsilon: Predict, z: Tensor, t: Tensor) -> None:
        times.append(float(t[0]))
        for name, stencil in stencils.items():
            norms[name].append(float(guide(epsilon, stencil, z, t).norm()))

    sampler = pipeline.metadata.sampler
    if sampler.precision == "auto":  # The figure shows small differences, which fp16 would blur.
        sampler = replace(sampler, precision="fp32")
    pipeline.generate([prompt], pipeline.noise([seed]), guidance, sampler, observe)
    return {"guidance": stored_form(guidance), "sampler": stored_form(sampler), "t": times, "norms": norms}


def draw_norms(pipeline: Pipeline, origin: Row, prompt: str, seed: int, strengths: Sequence[float], out: Path) -> None:
    """Draw Figure 1, with two panels for each strength w."""
    guidances = [replace(pipeline.metadata.guidance, w=w).resolve(pipeline.metadata.default_v) for w in strengths]
    trajectories = [trajectory_norms(pipeline, prompt, seed, guidance) for guidance in guidances]
    figure = Figure(figsize=(9, 0.4 + 3 * len(strengths)), layout="constrained")
    figure.suptitle(textwrap.fill(prompt, 90, max_lines=2), parse_math=False)
    rows = figure.subplots(len(strengths), 2, squeeze=False)
    for (left, right), w, trajectory in zip(rows, strengths, trajectories, strict=True):
        for number, (name, values) in enumerate(trajectory["norms"].items()):
            (left if number < 2 else right).plot(values, "--" if number % 2 else "-", color=f"C{number}", label=name)
        for axes, title in ((left, "predictions"), (right, "terms before their strengths")):
            axes.set(title=f"w = {w:g}: {title}", xlabel="step, from noise to image", ylabel="norm")
            axes.set_ylim(bottom=0, top=1.05 * axes.get_ylim()[1])
            axes.locator_params("x", integer=True)
            axes.legend()
    save_plot(figure, {**origin, "prompt": prompt, "seed": seed, "trajectories": trajectories}, out)


def draw_inner(
    loaded: Iterable[tuple[Pipeline, Row]], prompt: str, seeds: Sequence[int], guidances: Sequence[Guidance], out: Path
) -> None:
    """Draw Figures 3 and 4, with a column for each guidance, and a row for each checkpoint and seed."""
    images, labels, cells = [], [], []
    for pipeline, origin in loaded:
        name = Path(*(part for part in Path(origin["checkpoint"]).parts if part != "checkpoints"))
        name = name.parent if name.name.startswith("step-") and name.parent.name else name
        sampler = stored_form(pipeline.metadata.sampler)
        for seed in seeds:
            for guidance in guidances:
                images += pipeline(prompt, seed, guidance=guidance)
                labels.append(f"beta {guidance.beta:g}, seed {seed}, step {origin['step']} of {name.name}")
                cells.append(
                    {
                        **origin,
                        "seed": seed,
                        "guidance": stored_form(guidance.resolve(pipeline.metadata.default_v)),
                        "sampler": sampler,
                    }
                )
    captioned_grid(images, labels, len(guidances), title=prompt).save(out)
    save_numbers({"prompt": prompt, "cells": cells}, out)


def save_plot(figure: Figure, numbers: Row, out: Path) -> None:
    write_plot(out, figure, dpi=120)
    save_numbers(numbers, out)


def save_numbers(numbers: Row, out: Path) -> None:
    write_text(out.with_suffix(".json"), json.dumps(numbers, indent=1) + "\n")
