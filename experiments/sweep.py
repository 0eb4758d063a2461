"""One checkpoint scored over a grid of guidance and sampler settings, on the same prompts and noise."""

import itertools
import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from icfg.diffusion import Guidance, SamplerConfig
from icfg.evaluation.evaluator import Evaluator
from icfg.experiments.plans import read_plan, require_own_files, settings_of
from icfg.experiments.sweep_results import RESULT_FILES, Result, cell_label, write_results
from icfg.models.autoencoder import load_autoencoder
from icfg.runtime import processes
from icfg.runtime.errors import require
from icfg.runtime.files import lock, write_bytes
from icfg.runtime.nested import Settings, merged
from icfg.runtime.plots import image_bytes
from icfg.runtime.sections import require_registered, require_used, updated
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.image_files import is_valid_image
from icfg.storage.importing import import_weights
from icfg.storage.locate import load_metadata, load_weights, weights_checksum
from icfg.storage.records import Records, Row
from icfg.storage.run import Run
from icfg.storage.scores import read_scores, summary_line
from icfg.storage.weight_names import validate_earlier_weights

MAX_CELLS = 2000
KEPT_IMAGES = 4  # Of each cell.


@dataclass(frozen=True)
class Cell:
    """One point of a sweep's grid."""

    values: dict[str, Any]  # Its value on each axis.
    guidance: Guidance
    sampler: SamplerConfig


def load_cells(
    name: str, guidance: Guidance, sampler: SamplerConfig, changes: Settings, default_v: float = 0.0
) -> list[Cell]:
    """Read a YAML file with `settings` for all cells and `grids` of axes. The flags in `changes` win.

    `default_v` is that of the weights, for the cells that state no `guidance.v`.
    """
    path, plan = read_plan(name, "sweeps", {"grids": list}, {"settings": dict})
    shared = settings_of(plan["settings"], str(path))
    cells: dict[tuple[Guidance, SamplerConfig], Cell] = {}
    for axes in plan["grids"]:
        lists = isinstance(axes, dict) and all(isinstance(values, list) and values for values in axes.values())
        require(lists, f"{path}: a grid gives a list for each setting, such as guidance.w: [1, 2]")
        require(len(cells) + math.prod(map(len, axes.values())) <= MAX_CELLS, f"{path} has over {MAX_CELLS:,} cells")
        for key in axes:
            section, _, setting = str(key).partition(".")
            require(setting, f"{path}: an axis names one setting, such as guidance.w, not {key}")
            require(setting not in changes.get(section, {}), f"--{key} is an axis of {path}; change it there")
        for values in (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())):
            own = settings_of(values, str(path))
            require({*own, *shared} <= {"guidance", "sampler"}, f"{path} may only set guidance and sampler")
            settings = merged({"guidance": {}, "sampler": {}}, shared, changes, own)
            cell = Cell(
                values,
                updated(guidance, settings["guidance"], "guidance").resolve(default_v),
                updated(sampler, settings["sampler"]),
            )
            validate_earlier_weights(cell.guidance)
            require_registered(cell.sampler)
            require_used(own, {"guidance": cell.guidance, "sampler": cell.sampler})
            cells.setdefault((cell.guidance, cell.sampler), cell)
    return list(cells.values())


def import_once(source: str, run: Run, settings: Settings, encoders: Settings) -> None:
    """Make a run of `source`, unless an earlier call has."""
    if not run.steps():
        name = encoders.get("autoencoder")
        if name and load_autoencoder(name).fingerprint != load_metadata(source).fingerprints["autoencoder"]:
            encoders = encoders | {"autoencoder": None}  # An exchanged decoder applies only to this call.
        import_weights(source, run.folder, settings, encoders)
        return
    (theirs, _, new), (ours, _, old) = load_weights(source), load_weights(run.folder)
    same = theirs.metadata.fingerprints == ours.metadata.fingerprints and new.keys() == old.keys()
    require(
        same and all(new[name].equal(old[name]) for name in new),
        f"{run.folder} holds other weights; choose another --out",
    )


def sweep(cells: list[Cell], evaluator: Evaluator, checkpoint: Checkpoint, out: Path) -> None:
    """Score the cells that `out` lacks. Every rank must call this."""
    records = Records(out / "sweep.jsonl")
    weights = weights_checksum(checkpoint, evaluator.settings.weights)

    def claim(held: ExitStack) -> list[Row]:
        out.mkdir(parents=True, exist_ok=True)
        require(held.enter_context(lock(out / ".lock", wait=False)), f"another sweep is writing to {out}")
        require_own_files(records.path, *RESULT_FILES)
        earlier = read_scores(records)
        for row in earlier:
            require(
                row["weights"] == weights, f"{out} holds a sweep of {row['checkpoint']}; name that, or another --out"
            )
        return earlier

    with ExitStack() as held:
        earlier, results = processes.all_ranks_wait_for_main(lambda: claim(held)), []
        for cell in cells:
            evaluator.change_sampling(cell.guidance, cell.sampler, evaluator.settings.weights)
            protocol = evaluator.protocol
            row = next((row for row in earlier if row["protocol"] == protocol), None)
            if row is None:
                row = evaluator.score(checkpoint.folder) | {
                    # This names the run and the step, and no local path.
                    "checkpoint": "/".join(checkpoint.folder.parts[-3:]),
                    "weights": weights,
                    "seconds_an_image": evaluator.seconds_an_image,
                }
                processes.all_ranks_wait_for_main(partial(records.append, row))
                processes.say(f"{cell_label(cell.values)}: {summary_line(row)}")
            results.append(result := Result(cell.values, row))
            processes.all_ranks_wait_for_main(partial(_keep_images, evaluator, out / result.images_file))
        table = processes.all_ranks_wait_for_main(
            lambda: write_results(results, evaluator.first_prompts(KEPT_IMAGES), out)
        )
    processes.say(table)


def _keep_images(evaluator: Evaluator, path: Path) -> None:
    """Store the first images of the cell that the evaluator is set to, side by side, unless they are there."""
    if not is_valid_image(path):
        strip = np.hstack([np.asarray(image) for image in evaluator.first_images(KEPT_IMAGES)])
        write_bytes(path, image_bytes(Image.fromarray(strip), path.suffix))
