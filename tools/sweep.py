"""Score one checkpoint over a grid of guidance and sampler settings."""

from collections.abc import Sequence

from icfg.runtime.errors import require
from icfg.runtime.nested import merged
from icfg.runtime.paths import expand, expand_input
from icfg.runtime.sections import stored_form
from icfg.storage.search import check_weights
from icfg.storage.steps import select_weights
from icfg.tools import cli
from icfg.training.config_files import find_config, load_config, load_run_config


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("sweep", f"{__doc__} Settings default to its run's own.", cli.SCORING_SETTINGS)
    parser.add_argument("sweep", metavar="FILE", help="A sweep's YAML file, or the name of a shipped one.")
    parser.add_argument(
        "--checkpoint", required=True, metavar="PATH", help="A run, a checkpoint, an export or Stable Diffusion."
    )
    parser.add_step()
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="The folder for the scores, plots and images. A rerun resumes.",
    )
    arguments, changes = parser.read(argv)
    find_config(arguments.sweep, "sweeps")
    name, weights = select_weights(arguments.checkpoint, arguments.step, changes.get("evaluation", {}).get("weights"))
    if weights is not None:
        changes = merged(changes, {"evaluation": {"weights": weights}})
    out, path = expand(arguments.out, "--out"), expand_input(name, "--checkpoint").absolute()
    check_weights(name)

    from icfg.evaluation.watcher import make_evaluator
    from icfg.experiments.sweep import import_once, load_cells, sweep
    from icfg.runtime import processes
    from icfg.storage.checkpoint import Checkpoint
    from icfg.storage.locate import all_ranks_load_weights
    from icfg.storage.posthoc_ema import pin_weights
    from icfg.storage.run import Run

    run = Run(path) if Run(path).exists() else Run(path.parent.parent)
    if not run.exists():  # Weights from elsewhere get a run of their own.
        require(changes.get("data", {}).get("path"), f"{arguments.checkpoint} is not a run or in one; give --data.path")
        path = out / "imported"
        run, encoders = Run(path), changes.get("encoders", {})
        # The other flags must not outlive this call, so the run does not store them.
        base = stored_form(load_config("coco256_cfg", {"encoders": encoders}, for_training=False))
        processes.all_ranks_wait_for_main(lambda: import_once(arguments.checkpoint, run, base, encoders))
    config = load_run_config(run, changes).scoring()
    with all_ranks_load_weights(path, config.evaluation.weights) as loaded:
        default_v = loaded.checkpoint.metadata.default_v
        cells = load_cells(arguments.sweep, config.guidance, config.sampler, changes, default_v)
        evaluator = processes.all_ranks_run(lambda: make_evaluator(config, run, loaded))
        checkpoint = Checkpoint(loaded.checkpoint.folder)
        # Each cell loads the weights again, and a live run may be pruned between two cells.
        processes.all_ranks_wait_for_main(lambda: run.is_live() and pin_weights(run, checkpoint, loaded.which))
        sweep(cells, evaluator, checkpoint, out)
    processes.leave()


if __name__ == "__main__":
    cli.run(main)
