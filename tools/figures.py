"""Draw the paper's Figures 1, 3 and 4, or Theorem 3.1."""

from collections.abc import Sequence
from dataclasses import replace

from icfg.diffusion import Guidance
from icfg.runtime import texts
from icfg.runtime.errors import require
from icfg.runtime.paths import expand
from icfg.runtime.plots import SUFFIXES_IN_WORDS, require_new_figure
from icfg.runtime.sections import updated
from icfg.storage.search import check_weights
from icfg.storage.steps import select_weights
from icfg.tools import cli

FIGURES = {
    "norms": "Figure 1: the norms of the predictions and of each order's term along a trajectory.",
    "inner": "Figures 3 and 4: one prompt across inner scales, with a row for each checkpoint and seed.",
    "theorem": "Theorem 3.1: guided samples against the tilted distribution, on a Gaussian mixture.",
}
MAX_VALUES = 16


def main(argv: Sequence[str] | None = None) -> None:
    figure, rest = cli.subcommand("icfg figures", FIGURES, argv)
    arguments, changes = _parser(figure).read(rest)
    out = expand(arguments.out, "--out")
    require_new_figure(out)
    for name, values in vars(arguments).items():
        require(not isinstance(values, list) or len(values) <= MAX_VALUES, f"--{name} takes up to {MAX_VALUES} values")
    swept, flag = ("beta", "--betas") if figure == "inner" else ("w", "--strengths")
    require(swept not in changes.get("guidance", {}), f"this figure varies guidance.{swept}; give {flag}")

    if figure == "theorem":
        require(all(0 <= w <= 20 for w in arguments.strengths), "--strengths must lie between 0 and 20")

        from icfg.experiments.theorem import draw_theorem

        draw_theorem(arguments.strengths, out)
    else:
        require(len(arguments.prompt) == 1, "give --prompt once")
        prompt = texts.tidy(arguments.prompt[0], "--prompt")
        places = cli.take_places(changes)
        given = [arguments.checkpoint] if figure == "norms" else arguments.checkpoint
        selections = [select_weights(name, arguments.step, arguments.weights) for name in given]
        for name, weights in selections:
            check_weights(name, weights)

        from icfg.experiments.figures import draw_inner, draw_norms, load

        if figure == "norms":
            pipeline, origin = load(*selections[0], changes, places)
            draw_norms(pipeline, origin, prompt, arguments.seed, arguments.strengths, out)
        else:
            guidance = updated(Guidance(w=0.0), changes.pop("guidance", {}))  # Every checkpoint gets the same.
            guidances = [replace(guidance, beta=beta) for beta in arguments.betas]
            loaded = (load(name, weights, changes, places) for name, weights in selections)
            draw_inner(loaded, prompt, arguments.seeds, guidances, out)
    print(f"wrote {out} and {out.with_suffix('.json')}")


def _parser(figure: str) -> cli.Parser:
    parser = cli.Parser(f"figures {figure}", FIGURES[figure], () if figure == "theorem" else ("guidance", "sampler"))
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="FILE",
        help=f"The {SUFFIXES_IN_WORDS} file to write. It must not exist yet. A .json file beside it gets the numbers.",
    )
    if figure == "theorem":
        add(
            "--strengths",
            type=float,
            nargs="+",
            default=[0.0, 0.5, 1.0, 3.0],
            metavar="W",
            help="Values of w. Each gets a panel.",
        )
        return parser
    if figure == "norms":
        add("--checkpoint", required=True, metavar="PATH", help="A run, a checkpoint or an export.")
        add(
            "--strengths", type=float, nargs="+", default=[3.0, 80.0], metavar="W", help="Values of w. Each gets a row."
        )
        add("--seed", type=int, default=0, help="Random seed of the noise.")
    else:
        add("--checkpoint", required=True, action="extend", nargs="+", metavar="PATH", help="Runs or checkpoints.")
        add(
            "--betas",
            type=float,
            nargs="+",
            default=[1.0, 1.2, 1.4, 1.6],
            metavar="BETA",
            help="Inner scales. Each gets a column.",
        )
        add(
            "--seeds",
            type=int,
            nargs="+",
            default=[0],
            metavar="N",
            help="Random seeds. Each gets a row for each checkpoint.",
        )
    add("--prompt", required=True, action="append", metavar="TEXT", help="The prompt.")
    parser.add_step()
    add("--weights", metavar="NAME", help="The weights to use. The names and the default are as in sample.py.")
    parser.add_places()
    return parser


if __name__ == "__main__":
    cli.run(main)
