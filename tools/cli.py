"""What the commands share: settings from flags, and errors in one line. Nothing here imports torch."""

import argparse
import dataclasses
import difflib
import gc
import io
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import jsonargparse

from icfg.runtime import launcher, texts, threads
from icfg.runtime.errors import SharedError, UserError, describe, is_first_process, require
from icfg.runtime.flags import add_flags
from icfg.runtime.nested import Settings
from icfg.runtime.paths import expand_input
from icfg.runtime.registry import import_plugin
from icfg.runtime.sections import ModelName, Section
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.run import Run
from icfg.storage.search import find_weights
from icfg.training.config_files import SECTIONS, config_flags, resolved

OUT_OF_MEMORY = "ran out of memory; raise train.accumulate, or lower evaluation.batch_size or --batch_size"
MAX_BATCH_SIZE = 16_384
SCORING_SETTINGS = ("evaluation", "guidance", "sampler", "data", "encoders", "lineage", "compile")
# A second one of these flags would drop the first.
_SINGLE_INPUTS = ("checkpoint", "prompts", "resume", "branch_from", "source", "images", "step", "across")


class _BaseParser(jsonargparse.ArgumentParser):
    """A parser whose errors are one line."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if len(message) >= 1000:
            message = f"{message[:500]} … {message[-300:]}"
        raise UserError(message)


class Parser(_BaseParser):
    """A command's own arguments, and a flag for each setting in some parts of the config.

    `settings` names those parts, or single settings. With None, every setting has a flag.
    """

    def __init__(
        self, command: str = "", description: str | None = None, settings: Sequence[str] | None = None
    ) -> None:
        super().__init__(prog=f"icfg {command}", description=description, allow_abbrev=False)
        self._settings, self._default_config, self._has_places = settings, "", False
        self._resumes = False
        self.add_argument(
            "--plugins",
            action="append",
            metavar="FILE.py",
            help="A Python file that registers your own backbone, loss term, metric or other part. The flag may be "
            "repeated. With --help, their settings are listed too.",
        )

    def add_config(self, default: str = "demo") -> None:
        """Add --config. `read` then gives `config` as a list, for `load_config`."""
        self._default_config = default
        self.add_argument(
            "--config",
            action="append",
            metavar="FILE",
            help=f"A YAML file, or the name of a shipped one; by default {default}. Of several, the later ones win.",
        )

    def add_resume(self) -> None:
        """Add --resume, and let --branch_from bring the settings of its run."""
        self._resumes = True
        self.add_argument(
            "--resume", metavar="RUN", help="Go on with this run under its stored settings. Other flags change them."
        )

    def add_step(self, default: str | None = "last") -> None:
        """Add --step, for `select_weights`."""
        self.add_argument(
            "--step",
            default=default,
            metavar="N|best|last",
            help="The checkpoint of a run to take. best is the step and the weights with the best first metric under "
            "the run's own settings.",
        )

    def add_prompts(self) -> None:
        """Add --prompt, --prompts and --prompt_column. `read_prompts` reads them."""
        self.add_argument("--prompt", action="append", metavar="TEXT", help="A prompt. The flag may be repeated.")
        self.add_argument(
            "--prompts",
            metavar="FILE",
            help="A text file with one prompt a line, or a CSV, TSV, JSON, JSON Lines or Parquet table.",
        )
        self.add_argument("--prompt_column", metavar="NAME", help="The table's column, if it has an unusual title.")

    def add_batch_size(self) -> None:
        """Add --batch_size. `get_batch_size` validates it."""
        self.add_argument(
            "--batch_size", type=int, default=50, help="Number of images that each process generates at a time."
        )

    def add_places(self) -> None:
        """Add the flags that say where a checkpoint's frozen networks have moved. `take_places` reads them."""
        self._has_places = True

    def read(self, argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
        """Return the command's own arguments, and the settings that flags gave. Plugins are imported first."""
        words = list(sys.argv[1:] if argv is None else argv)
        _import_plugins(words)
        names = self._add_setting_flags()
        sections = dict.fromkeys(name.partition(".")[0] for name in names)
        _require_known_settings(words, [f"--{name}" for name in names])
        try:
            given = self.parse_args(words, defaults=False).as_dict()
        except RecursionError:
            raise UserError("the value of a flag nests too deeply") from None
        typed = [word.partition("=")[0] for word in words]
        for name in _SINGLE_INPUTS:
            adds_up = name == "checkpoint" and isinstance(given.get(name), list)
            require(typed.count(f"--{name}") < 2 or adds_up, f"give --{name} only once")

        changes = resolved({name: given.pop(name) for name in sections if name in given})
        _require_registered_names(changes)
        if "resume" in given:
            run = _run_to_resume(given["resume"])
            if "run_dir" in changes:
                suggestion = _suggest_branch(run.checkpoint_folder(max(run.steps(), default=0)), given["resume"])
                raise UserError(f"--resume names the run's folder, so leave out --run_dir{suggestion}")
            given["config"] = [run.config, *given.get("config", [])]
            changes["run_dir"] = str(run.folder)
        elif changes.get("branch_from") and self._resumes:
            given["config"] = [*_settings_to_branch_from(changes, "config" in given), *given.get("config", [])]
            changes.setdefault("init_from", None)  # The parent's own origin is not the branch's.
        elif self._default_config:
            given.setdefault("config", [self._default_config])
        return argparse.Namespace(**(self.get_defaults().as_dict() | given)), changes

    def _add_setting_flags(self) -> list[str]:
        """Add this command's flags for settings. Returns their dotted names."""
        flags = []
        for flag in config_flags():
            section = flag.name.partition(".")[0]
            if self._settings is None or section in self._settings or flag.name in self._settings:
                flags.append(flag)
            elif self._has_places and section in ("model", "encoders") and flag.has_type(ModelName):
                moved = {"default": None, "help": "Its new folder or hub name.", "group": "Networks that have moved"}
                flags.append(dataclasses.replace(flag, **moved))  # type: ignore[arg-type]
        add_flags(self, flags)
        return [flag.name for flag in flags]


def get_batch_size(arguments: argparse.Namespace) -> int:
    batch_size = arguments.batch_size
    require(
        0 < batch_size <= MAX_BATCH_SIZE, f"--batch_size must be between 1 and {MAX_BATCH_SIZE:,}, not {batch_size}"
    )
    return batch_size


def read_prompts(arguments: argparse.Namespace) -> list[str]:
    """Return the prompts that the flags of `Parser.add_prompts` give."""
    require((arguments.prompt is None) != (arguments.prompts is None), "give either --prompt or --prompts")
    if arguments.prompts is None:
        require(arguments.prompt_column is None, "--prompt_column goes with --prompts")
        return [texts.tidy(prompt, "--prompt") for prompt in arguments.prompt]

    from icfg.datasets import prompts  # Other commands need not wait for the table readers.

    return prompts.read_prompts(expand_input(arguments.prompts, "--prompts"), arguments.prompt_column)


def take_places(changes: Settings) -> Settings:
    """Remove the settings of `Parser.add_places` from `changes`, and return them for `CheckpointMetadata.moved`."""
    places: Settings = {name: changes.pop(name) for name in ("model", "encoders") if name in changes}
    return places


def subcommand(program: str, commands: dict[str, str], argv: Sequence[str] | None) -> tuple[str, list[str]]:
    """Return the command that the first argument names, and the other arguments.

    Those are left to the command's own parser, because its flags depend on the plugins that they name.
    """
    first, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    parser = _BaseParser(prog=program)
    subcommands = parser.add_subcommands(dest="command")
    for name, summary in commands.items():
        subcommands.add_subcommand(name, _BaseParser(), help=summary)
    return parser.parse_args([first]).command, rest


def _import_plugins(words: list[str]) -> None:
    """Import the files of --plugins before the other flags are parsed, since they bring flags of their own."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--plugins", action="append", default=[])
    try:
        arguments, _ = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    for name in arguments.plugins:
        import_plugin(expand_input(name, "--plugins"))


def _require_known_settings(words: list[str], known: list[str]) -> None:
    """Refuse a dotted flag that no setting has, and name the likely cause."""
    for word in words:
        flag = word.partition("=")[0]
        if re.fullmatch(r"--\w+(\.[\w-]+)+", flag) and flag not in known:
            close = difflib.get_close_matches(flag, known, n=1, cutoff=0.9)
            hint = f"did you mean {close[0]}?" if close else "--help lists them. For a plugin's, give --plugins FILE.py"
            raise UserError(f"this command has no setting {flag}; {hint}")


def _require_registered_names(changes: Settings) -> None:
    """Refuse a flag that names an unknown entry at once, before any slow work."""
    for section in SECTIONS.keys() & changes.keys():
        if issubclass(SECTIONS[section], Section):
            for chosen in SECTIONS[section].choices_in(changes[section]):
                chosen.require_registered()


def _run_to_resume(folder: str) -> Run:
    run = Run(expand_input(folder, "--resume").absolute())
    require(
        run.exists(),
        f"{folder} is not a run; --resume takes the folder that holds run.json and checkpoints/"
        f"{_suggest_branch(run.folder, folder)}",
    )
    require(run.config.is_file(), f"{folder} has no {run.config.name}; give the --config and flags that began it")
    return run


def _suggest_branch(checkpoint_directory: Path, name: str) -> str:
    """Return a sentence that names --branch_from, or an empty string if the directory is no resumable checkpoint."""
    with suppress(UserError):
        if Checkpoint(checkpoint_directory).is_resumable():
            return (
                f". To continue it as a new run, give --branch_from {name} in place of --resume, with a new --run_dir"
            )
    return ""


def _settings_to_branch_from(changes: Settings, has_config: bool) -> list[Path]:
    """Return the config file of the run that a branch comes from. A branch that has begun has its own."""
    require("run_dir" in changes, "--branch_from makes a new run, so name its folder with --run_dir")
    branch = Run(Path(changes["run_dir"]))
    is_own_parent = Path(changes["branch_from"]).resolve().is_relative_to(branch.folder.resolve())
    require(not is_own_parent, "a branch is a new run; give it another --run_dir than the run it comes from")
    if branch.steps() and branch.config.is_file():
        return [branch.config]
    parent = find_weights(changes["branch_from"]).run()
    if parent is not None and parent.config.is_file():
        return [parent.config]
    require(has_config, f"{changes['branch_from']} is not in a run with a config.yaml; give its settings with --config")
    return []


def run(main: Callable[[], None]) -> None:
    """Run a command. A fault that the user can mend becomes one line on stderr, and exit status 1."""
    threads.set_openmp_defaults()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # Logs are followed live.
    try:
        with launcher.exiting_on_signals():
            launcher.warn_of_ignored_flags()
            main()
    except (UserError, OSError) as error:
        if is_first_process() or not isinstance(error, SharedError):
            print(f"error: {describe(error)}", file=sys.stderr)
        sys.exit(1)
    except (RuntimeError, MemoryError) as error:
        if type(error).__name__ == "OutOfMemoryError":  # This is torch's, and torch is not imported here.
            sys.exit(f"error: the GPU {OUT_OF_MEMORY}")
        if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
            sys.exit(f"error: this machine {OUT_OF_MEMORY}")
        raise
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # Otherwise Python spends half a second at exit, searching torch's objects for cycles.
