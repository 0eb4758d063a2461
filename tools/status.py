"""Show each run's step, whether it is live, its speed, time left, last loss and best score."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from icfg.runtime.errors import UserError, describe, require
from icfg.runtime.paths import expand_input
from icfg.storage.run import Run
from icfg.storage.status import find_runs, read_status, status_table
from icfg.tools import cli

MAX_LISTED_PATHS = 5


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("status", __doc__, ())
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="Runs, or directories that hold runs, such as a study's. Other paths are skipped.",
    )
    arguments, _ = parser.read(argv)
    runs: dict[Path, Run] = {}  # By resolved path, because arguments may overlap.
    errors: list[str] = []
    statuses, skipped_paths = [], []
    for argument in arguments.runs:
        with _collect_error(errors):
            path = expand_input(argument, "RUN")
            require(path.exists(), f"{path} is not a run: it does not exist")
            if not (found_runs := find_runs(path)):
                skipped_paths.append(repr(str(path)))
            for run in found_runs:
                runs.setdefault(run.folder.resolve(), run)
    for run in runs.values():
        with _collect_error(errors):
            statuses.append(read_status(run))
    if statuses:
        print(status_table(statuses))
    if skipped_paths:
        listed = ", ".join(skipped_paths[:MAX_LISTED_PATHS])
        if len(skipped_paths) > MAX_LISTED_PATHS:
            listed += f" and {len(skipped_paths) - MAX_LISTED_PATHS:,} more paths"
        require(runs or errors, f"no run in {listed}; give directories that train.py or tools/convert.py import wrote")
        print(f"skipped, no run in {listed}", file=sys.stderr)
    if errors:
        raise UserError(errors[0] + (f". {len(errors) - 1:,} more could not be read either" if errors[1:] else ""))


@contextmanager
def _collect_error(errors: list[str]) -> Iterator[None]:
    """Append an error of the block to `errors`, so that one unreadable run does not hide the others."""
    try:
        yield
    except (UserError, OSError) as error:
        errors.append(describe(error))


if __name__ == "__main__":
    cli.run(main)
