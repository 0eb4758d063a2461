"""Score the checkpoints of runs that lack a score, or images from any model."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from icfg.runtime.errors import is_first_process, require
from icfg.runtime.files import write_bytes
from icfg.runtime.nested import Settings, flattened, merged
from icfg.runtime.paths import expand, expand_input
from icfg.runtime.sections import require_registered
from icfg.storage.checkpoint import CONFIG
from icfg.storage.run import Run
from icfg.storage.scores import format_score
from icfg.storage.steps import resolve_step
from icfg.tools import cli
from icfg.training.config import Config
from icfg.training.config_files import Layer, load_config, load_run_config

if TYPE_CHECKING:
    from icfg.datasets.manifest import Dataset
    from icfg.evaluation.image_folder import ImageFolder

# These settings are about generating images, so they cannot act on a folder.
_GENERATING = (
    "lineage.",
    "guidance.",
    "sampler.",
    "evaluation.weights",
    "evaluation.every",
    "evaluation.final_samples",
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("evaluate", f"{__doc__} For runs, settings default to each run's own.", cli.SCORING_SETTINGS)
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="Folders that train.py or tools/convert.py wrote.")
    parser.add_step(default=None)
    add("--watch", action="store_true", help="Wait for the runs, and follow them to their end.")
    add("--poll_seconds", type=float, default=10.0, help="Seconds between two looks of --watch.")
    add(
        "--images",
        metavar="DIR|FILE.npz",
        help="Score these images against the references in --data.path, or the images in --evaluation.reference.",
    )
    add(
        "--captions",
        metavar="FILE",
        help="With --images: a table of their prompts, or a list whose line N is the prompt of the image numbered N.",
    )
    add(
        "--image_size",
        metavar="WxH|any",
        help="With --images: score only the images of this size, or those of any size. By default, a directory in "
        "which only a few images have another size is refused, unless they are grids of the samples.",
    )
    add(
        "--config",
        action="append",
        metavar="FILE",
        help="With --images: the config whose metrics are taken. By default, those that the data was prepared for.",
    )
    add("--json", metavar="FILE", help="With --images: also write the scores to this file.")
    arguments, changes = parser.read(argv)
    require(bool(arguments.runs) != (arguments.images is not None), "give either runs or --images")
    if arguments.runs:
        _score_runs(arguments, changes)
    else:
        _score_images(arguments, changes)


def _score_runs(arguments: argparse.Namespace, changes: Settings) -> None:
    for flag in ("captions", "config", "image_size", "json"):
        require(getattr(arguments, flag) is None, f"--{flag} goes with --images, and not with runs")
    require(0 < arguments.poll_seconds <= 300, "--poll_seconds must be above 0 and at most 300")
    require(not (arguments.watch and arguments.step), "--watch scores every checkpoint, so leave out --step")
    runs = [Run(expand_input(folder, "RUN")) for folder in arguments.runs]
    for run in runs:
        run.require_checkpoints_in_place()
        could_become_a_run = not (run.folder.is_file() or (run.folder / CONFIG).exists())
        require(
            run.exists() or (arguments.watch and could_become_a_run),
            f"{run.folder} is not a run; tools/convert.py import makes one of a checkpoint or an export, and "
            "--images scores a folder of images",
        )
        if arguments.watch and not run.steps() and is_first_process():
            print(f"waiting for the first checkpoint of {run.folder}")
    only_steps, overrides = {}, dict.fromkeys(runs, changes)
    for run in runs if arguments.step is not None else ():
        only_steps[run], weights = resolve_step(run, arguments.step, changes.get("evaluation", {}).get("weights"))
        if weights is not None:
            overrides[run] = merged(changes, {"evaluation": {"weights": weights}})

    from icfg.evaluation.watcher import score_runs
    from icfg.runtime import processes

    poll_seconds = arguments.poll_seconds if arguments.watch else None
    score_runs(runs, lambda run: load_run_config(run, overrides[run]).scoring(), poll_seconds, only_steps)
    processes.leave()


def _score_images(arguments: argparse.Namespace, changes: Settings) -> None:
    from icfg.datasets.sources.columns import Columns
    from icfg.evaluation.folder_settings import fitted_to_prompts
    from icfg.evaluation.image_folder import open_image_folder
    from icfg.evaluation.sample_filter import parse_size_filter

    given = flattened(changes)
    idle = [name for name in given if name.startswith(_GENERATING)]
    idle += [flag for flag in ("watch", "step") if getattr(arguments, flag)]
    require(not idle, f"--{next(iter(idle), '')} has no effect on images that exist already; leave it out")
    out = None if arguments.json is None else expand(arguments.json, "--json")
    require(out is None or _may_replace(out), f"{out} exists and holds no earlier scores; choose another --json")
    table = None if arguments.captions is None else expand_input(arguments.captions, "--captions")
    columns = Columns.named(given.get("data.image_column"), given.get("data.caption_column"))
    size_filter = parse_size_filter(arguments.image_size or "auto")
    folder = open_image_folder(expand_input(arguments.images, "--images"), table, columns, size_filter)
    samples = given.get("evaluation.samples")
    if samples is not None:
        require(samples <= len(folder.items), f"{folder.path} has {len(folder.items):,} images, not {samples:,}")

    config, dataset, resolution = _resolve_image_config(arguments.config or [], changes, folder)
    require_registered(config.evaluation)
    settings = fitted_to_prompts(config.evaluation, folder, named="evaluation.metrics" in given)

    from icfg.evaluation.folder_scoring import score_folder
    from icfg.runtime import processes

    row = score_folder(folder, settings, config.encoders, dataset, resolution, samples)
    processes.say("  ".join(format_score(row, name) for name in settings.metrics))
    if out is not None:
        processes.all_ranks_wait_for_main(lambda: write_bytes(out, json.dumps(row, indent=1).encode() + b"\n"))
    processes.leave()


def _resolve_image_config(
    files: list[str], changes: Settings, folder: "ImageFolder"
) -> tuple[Config, "Dataset | None", int]:
    """Return the config for --images, its dataset if it has one, and the resolution at which images are compared."""
    from icfg.datasets.manifest import FILENAME, Dataset
    from icfg.evaluation.folder_settings import prepared_metrics

    given = flattened(changes)
    config = load_config(files, changes, for_training=False)
    has_reference_images = config.evaluation.get_reference_images_path() is not None
    data_directory = Run(Path(config.run_dir)).data_folder(config.data.path)
    is_prepared = bool(config.data.path or files) and (data_directory / FILENAME).is_file()
    if has_reference_images and not is_prepared and "data.path" not in given:
        if folder.image_size and not files and "data.resolution" not in given:
            return config, None, min(folder.image_size)
        return config, None, config.data.resolution

    problem = f"{data_directory} has no {FILENAME}; run tools/prepare.py --out {data_directory}"
    require(
        is_prepared,
        f"{problem if config.data.path else '--images needs --data.path, for the references'}. To score against a "
        "directory or an .npz file of real images, pass that as --evaluation.reference",
    )
    dataset = Dataset(data_directory)
    defaults: Settings = {"encoders": {"clip": dataset.manifest.encoders["clip"]}}
    if not files:
        gives_clip_score = load_config([], defaults, for_training=False).encoders.clip_model.gives_clip_score
        defaults["evaluation"] = {"metrics": prepared_metrics(dataset) + ["clip_score"] * gives_clip_score}
    config = load_config([Layer(str(data_directory), defaults), *files], changes, for_training=False)
    resolution = config.data.resolution if "data.resolution" in given else dataset.manifest.resolution
    if not has_reference_images:
        dataset.require_encoders(resolution, {})
    return config, dataset, resolution


def _may_replace(path: Path) -> bool:
    """Tell whether the path is free, or holds what an earlier --json wrote."""
    with suppress(OSError, ValueError, AttributeError):
        if path.stat().st_size < 2**20:
            keys = json.loads(path.read_bytes()).keys()
            # A run's or a sweep's log of one row is a JSON object too, but it has a step.
            return keys >= {"protocol", "metric_info"} and "step" not in keys
    return not path.exists()


if __name__ == "__main__":
    cli.run(main)
