"""Draw a grid with prompts down the side, and seeds, checkpoints, runs or any guidance setting across."""

from collections.abc import Sequence

from icfg.experiments.grid_plan import SETTINGS_IN_WORDS, Column, plan_columns
from icfg.runtime.errors import require
from icfg.runtime.paths import expand
from icfg.runtime.plots import SUFFIXES_IN_WORDS, require_new_figure
from icfg.tools import cli

MAX_PROMPTS = 64


def main(argv: Sequence[str] | None = None) -> None:
    description = f"{__doc__} Guidance and the sampler default to each checkpoint's own."
    parser = cli.Parser("grid", description, ("guidance", "sampler"))
    add = parser.add_argument
    add(
        "--checkpoint",
        required=True,
        action="extend",
        nargs="+",
        metavar="PATH",
        help="A run, a checkpoint, an export or Stable Diffusion. If there are several, each gets a column.",
    )
    parser.add_step()
    parser.add_prompts()
    add(
        "--across",
        nargs="+",
        metavar=("SETTING", "VALUE"),
        help=f"What the columns vary, and its values: {SETTINGS_IN_WORDS}. By default, four seeds.",
    )
    add(
        "--out",
        required=True,
        metavar="FILE",
        help=f"The {SUFFIXES_IN_WORDS} file to write. It must not exist yet. A .json file beside it gets the settings.",
    )
    add("--labels", type=bool, default=True, help="With false, the grid holds only the images.")
    add("--seed", type=int, default=0, help="Random seed. Row i uses seed + i, unless seeds go across.")
    parser.add_batch_size()
    add("--weights", metavar="NAME", help="The weights to use. The names and the default are as in sample.py.")
    parser.add_places()
    arguments, changes = parser.read(argv)
    out, prompts = expand(arguments.out, "--out"), cli.read_prompts(arguments)
    require_new_figure(out)
    require(len(prompts) <= MAX_PROMPTS, f"a grid has up to {MAX_PROMPTS} prompts, and not {len(prompts):,}")
    require(arguments.seed >= 0, "--seed must not be negative")
    batch_size = cli.get_batch_size(arguments)
    places, seeds = cli.take_places(changes), tuple(range(arguments.seed, arguments.seed + len(prompts)))
    shared = Column(label="", checkpoint="", weights=arguments.weights, seeds=seeds, changes=changes)
    columns = plan_columns(shared, arguments.checkpoint, arguments.step, arguments.across or ())

    from icfg.experiments.grid import draw_comparison

    draw_comparison(prompts, columns, places, batch_size, arguments.labels, out)
    print(f"wrote {out} and {out.with_suffix('.json')}")


if __name__ == "__main__":
    cli.run(main)
