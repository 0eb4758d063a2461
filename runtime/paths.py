"""Expands the paths that users type in flags and configs, and shortens paths for labels."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from icfg.runtime.errors import require


def expand(value: str, name: str) -> Path:
    """Replace ~ and $VARIABLES in a path. `name` is the setting or flag that gave the path.

    An unset or empty variable is refused anywhere in the path, unless an existing file has that text in its name.
    """
    require(value, f"{name} is empty")
    require("\0" not in value, f"{name} holds a zero byte")
    path = Path(os.path.expandvars(os.path.expanduser(value)))  # noqa: PTH111
    unknown_user = value.startswith("~") and str(path).startswith("~")
    require(not unknown_user, f"{name} begins with a user that does not exist: {value}")
    for match in re.finditer(r"\$(?:(\w+)|\{([^}]*)\})", value, re.ASCII):
        variable = match[1] or match[2]
        literal = any(match[0] in folder.name and folder.exists() for folder in (path, *path.parents))
        require(os.environ.get(variable) or literal, f"{name} holds ${variable}, which is not set or is empty: {value}")
    return path


def expand_input(value: str, name: str) -> Path:
    """Expand the path of something to read, as `expand` does. A path that exists exactly as typed is not changed."""
    return Path(value) if os.path.lexists(value) else expand(value, name)


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "icfg")
    return Path(os.path.expanduser(os.environ.get("ICFG_CACHE_DIR") or default))  # noqa: PTH111


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Name absolute paths, which must differ, by the shortest ends that tell them all apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[1:][-depth:])) for path in paths]
