"""Makes the files that one node has written visible on the others.

An NFS client caches lookups, including failed ones, until the parent directory's attributes expire after 30 to 60 s.
Opening a directory fetches its attributes at once (close-to-open consistency), which invalidates those lookups.

So each process records the directories in which it writes or locks a file. Every collective of `processes` passes them
to the other ranks, which revalidate them. What one rank wrote before a collective, all can read after it.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_pending_directories: set[Path] = set()


def record_directory(directory: Path) -> None:
    """Have the other ranks revalidate `directory` at the next collective. Call this after changing it."""
    _pending_directories.add(directory.absolute())


def pop_recorded_directories() -> list[Path]:
    """Return the directories recorded since the last call. Other threads may record more meanwhile."""
    return [_pending_directories.pop() for _ in range(len(_pending_directories))]


def revalidate_directories(directories: Iterable[Path]) -> None:
    """Invalidate this node's cached lookups in `directories` and in their ancestors, any of which may be new."""
    paths = {path for directory in map(Path.absolute, directories) for path in (directory, *directory.parents)}
    for path in sorted(paths):  # A parent sorts before its children.
        with suppress(OSError):  # The directory may be unreadable, deleted, or local to another node.
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
