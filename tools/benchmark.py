"""Time training, scoring, sampling and preparation beside the official U-ViT code."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from icfg.runtime.errors import require
from icfg.runtime.paths import expand
from icfg.runtime.texts import tidy
from icfg.storage.search import find_weights
from icfg.tools import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("benchmark", f"{__doc__} Timing uses random weights, and downloads nothing.", ())
    parser.add_argument(
        "--peer", metavar="DIR", help="A checkout of baofff/U-ViT. Without it, the baseline is our model, run plainly."
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="Use small networks and no compiling. This checks the benchmark, and gives no figure.",
    )
    parser.add_argument("--json", metavar="FILE", help="Also write the rows to this file.")
    parser.add_argument("--targets", metavar="FILE.md", help="Measure only the GPU targets, and write their table.")
    parser.add_argument("--seconds", type=int, default=570, help="Time limit of --targets. Later rows are left out.")
    parser.add_argument("--loader", type=int, metavar="N", help="Time only the loader, on N synthetic images.")
    parser.add_argument("--sd", action="store_true", help="Time only Stable Diffusion, beside diffusers' pipeline.")
    parser.add_argument("--precision", metavar="PATH", help="Only measure fp16's errors, on this checkpoint.")
    parser.add_argument(
        "--prompt", default="a red circle in the top left", metavar="TEXT", help="The prompt for --precision."
    )
    arguments, _ = parser.read(argv)
    alone = [name for name in ("loader", "precision") if vars(arguments)[name] is not None]
    others = arguments.peer or arguments.quick or arguments.json or arguments.sd or arguments.targets
    require(not alone or not (others or alone[1:]), "--loader and --precision each stand alone")
    require(not (arguments.targets and (arguments.json or arguments.sd)), "--targets goes without --json and --sd")
    checkout = None if arguments.peer is None else expand(arguments.peer, "--peer").absolute()
    require(
        not checkout or (checkout / "libs" / "uvit_t2i.py").is_file(), f"{checkout} is not a checkout of baofff/U-ViT"
    )
    flag, name = ("--json", arguments.json) if arguments.targets is None else ("--targets", arguments.targets)
    out = None if name is None else expand(name, flag)
    require(not out or (out.parent.is_dir() and not out.is_dir()), f"{out} is not a file in a folder that exists")

    if arguments.loader is not None:
        require(0 < arguments.loader <= 10**7, "--loader must lie between 1 and 10,000,000")
        from icfg.experiments.benchmarks.loading import time_loader

        with tempfile.TemporaryDirectory() as folder:
            print(time_loader(Path(folder), arguments.loader))
        return

    if arguments.precision is not None:
        find_weights(arguments.precision)

        from icfg.experiments.benchmarks.precision import precision_table
        from icfg.pipeline import Pipeline

        print(precision_table(Pipeline.from_pretrained(arguments.precision), [tidy(arguments.prompt, "--prompt")] * 4))
        return

    from icfg.experiments.benchmarks.suite import print_rows
    from icfg.experiments.benchmarks.targets import Targets
    from icfg.experiments.benchmarks.workload import Workload
    from icfg.runtime.devices import require_gpu

    with tempfile.TemporaryDirectory() as folder:
        workload = Workload.choose(Path(folder), arguments.quick)
        if out is not None and arguments.targets is not None:
            if not workload.quick:
                require_gpu()
            Targets(workload, checkout, out, arguments.seconds).measure_all()
        else:
            print_rows(workload, checkout, arguments.sd, out)


if __name__ == "__main__":
    cli.run(main)
