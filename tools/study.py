"""Train variants of a config over several seeds, and tabulate them."""

from collections.abc import Sequence

from icfg.experiments.study_plan import load_study
from icfg.runtime.paths import expand
from icfg.tools import cli
from icfg.training.config_files import SECTIONS


def main(argv: Sequence[str] | None = None) -> None:
    settings = ["init_from", "compile", *SECTIONS]  # The study itself sets run_dir and seed.
    parser = cli.Parser("study", f"{__doc__} Flags apply to every variant.", settings)
    parser.add_argument("study", metavar="FILE", help="A study's YAML file, or the name of a shipped one.")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="The folder for the runs and study.md. A rerun resumes."
    )
    arguments, changes = parser.read(argv)
    out = expand(arguments.out, "--out")
    study = load_study(arguments.study, out, changes)

    for _, config in study.runs:
        config.require_inputs()

    from icfg.experiments.study import run_study
    from icfg.runtime import processes

    run_study(study, out)
    processes.leave()


if __name__ == "__main__":
    cli.run(main)
