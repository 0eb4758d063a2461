"""Defines the errors that the user can fix. Commands print them as one line, without a traceback."""

import os
import sys


class UserError(ValueError):
    """Raised for bad input or a bad state on disk. The message names the cause, and the remedy if there is one."""


class DamagedError(UserError):
    """Raised when a stored file differs from what was written."""


class SharedError(UserError):
    """Raised for an error that every process knows about, so that only one of them needs to report it."""


def require(condition: object, message: str) -> None:
    """Raise a `UserError` with `message` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def describe(error: BaseException) -> str:
    """Describe an error in one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"


def warn(message: str) -> None:
    """Print a warning to stderr without breaking a progress bar."""
    from tqdm import tqdm  # This import is slow, and --help does not need it.

    tqdm.write(f"warning: {message}", file=sys.stderr)


def is_first_process() -> bool:
    """Return whether this process is rank 0, which reports for the whole job. This needs no torch or process group."""
    return int(os.environ.get("RANK", 0)) == 0


def warn_for_all(message: str) -> None:
    """Print a warning on rank 0 only. Use this for a problem that every process of the job finds."""
    if is_first_process():
        warn(message)
