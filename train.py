"""Train a model, or resume its run."""

from collections.abc import Sequence

from icfg.tools import cli
from icfg.training.config_files import load_config


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(
        "train", f"{__doc__} Flags override the config file, and that overrides the defaults shown here."
    )
    parser.add_config()
    parser.add_resume()
    parser.add_argument(
        "--dry_run",
        action="store_true",
        help="Take a few steps and score one batch, then print the speed, total time, memory and disk. Writes no run.",
    )
    arguments, changes = parser.read(argv)
    config = load_config(arguments.config, changes)

    config.require_inputs()

    from icfg.runtime import processes
    from icfg.training.dry_run import dry_run
    from icfg.training.launch import train

    if arguments.dry_run:
        dry_run(config)
    else:
        train(config, changes)
    processes.leave()


if __name__ == "__main__":
    cli.run(main)
