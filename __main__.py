"""The `icfg` command: each script as a subcommand."""

import importlib

from icfg.tools import cli

COMMANDS = {
    "prepare": "icfg.tools.prepare",
    "train": "icfg.train",
    "status": "icfg.tools.status",
    "evaluate": "icfg.tools.evaluate",
    "sample": "icfg.sample",
    "grid": "icfg.tools.grid",
    "memorisation": "icfg.tools.memorisation",
    "report": "icfg.tools.report",
    "figures": "icfg.tools.figures",
    "finetune": "icfg.tools.finetune",
    "sweep": "icfg.tools.sweep",
    "study": "icfg.tools.study",
    "convert": "icfg.tools.convert",
    "benchmark": "icfg.tools.benchmark",
}


def dispatch() -> None:
    modules = {name: importlib.import_module(module) for name, module in COMMANDS.items()}
    summaries = {name: str(module.__doc__) for name, module in modules.items()}
    command, arguments = cli.subcommand("icfg", summaries, None)
    modules[command].main(arguments)


def main() -> None:
    cli.run(dispatch)


if __name__ == "__main__":
    main()
