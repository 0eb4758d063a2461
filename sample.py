"""Generate images from a checkpoint."""

from collections.abc import Sequence

from icfg.runtime.errors import require
from icfg.runtime.paths import expand
from icfg.runtime.plots import SUFFIXES_IN_WORDS, require_plot_suffix
from icfg.runtime.sections import require_used, updated
from icfg.storage.samples import INDEX
from icfg.storage.search import check_weights
from icfg.storage.steps import select_weights
from icfg.tools import cli

MAX_IMAGES, MAX_GRID_IMAGES = 10**6, 256


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        "sample",
        f"{__doc__} Guidance and the sampler default to the checkpoint's own.",
        ("guidance", "sampler", "compile"),
    )
    add = parser.add_argument
    add("--checkpoint", required=True, metavar="PATH", help="A run, a checkpoint, or an export by folder or hub name.")
    parser.add_step()
    parser.add_prompts()
    add(
        "--out",
        required=True,
        metavar="DIR",
        help="The folder for the numbered PNGs and samples.jsonl. A rerun adds the missing ones.",
    )
    add("--seed", type=int, default=0, help="Random seed of the first image. Image i uses seed + i.")
    add("--repeat", type=int, default=1, help="Number of images for each prompt.")
    parser.add_batch_size()
    add(
        "--weights",
        metavar="NAME",
        help="The weights to use: ema, model, or a post-hoc EMA such as ema-0.07. The default is ema, unless that is "
        "still largely its initial value. With --step best, it is the weights that were scored.",
    )
    add("--grid", metavar="FILE", help=f"Also write all the images with their prompts as one {SUFFIXES_IN_WORDS} file.")
    parser.add_places()
    arguments, changes = parser.read(argv)
    prompts = cli.read_prompts(arguments)
    require(arguments.seed >= 0, "--seed must not be negative")
    require(arguments.repeat > 0, f"--repeat must be at least 1, not {arguments.repeat}")
    batch_size = cli.get_batch_size(arguments)
    out, grid = expand(arguments.out, "--out"), expand(arguments.grid, "--grid") if arguments.grid else None
    if grid:
        require_plot_suffix(grid, "--grid")
    limit = MAX_GRID_IMAGES if grid else MAX_IMAGES
    require(len(prompts) * arguments.repeat <= limit, f"the limit is {limit:,} images{' in a grid' if grid else ''}")
    may_be_rerun = (out / INDEX).exists()
    require(may_be_rerun or not (grid and grid.exists()), f"{grid} exists; choose another --grid")
    prompts = [prompt for prompt in prompts for _ in range(arguments.repeat)]
    name, weights = select_weights(arguments.checkpoint, arguments.step, arguments.weights)
    check_weights(name, weights)

    from icfg.experiments.sampling import write_samples
    from icfg.pipeline import Pipeline
    from icfg.runtime import processes
    from icfg.storage.locate import all_ranks_load_weights

    compile, places = changes.pop("compile", None), cli.take_places(changes)
    with all_ranks_load_weights(name, weights) as loaded:
        checkpoint, which, _ = loaded.warn_of_early_ema()
        metadata = updated(checkpoint.metadata, changes).moved(places)
        require_used(changes, metadata)
        pipeline = Pipeline.from_loaded(loaded, metadata, processes.join().device)
    origin = {
        "checkpoint": str(checkpoint.folder),
        "step": metadata.step,
        "weights": which,
        "checksum": loaded.checksum,
        **loaded.describe_decoder(pipeline.metadata),
    }
    write_samples(pipeline, prompts, arguments.seed, out, origin, batch_size, compile, grid)
    processes.leave()


if __name__ == "__main__":
    cli.run(main)
