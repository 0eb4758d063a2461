"""Reads at offsets in many files, from many threads, and stays within the limit on open files."""

import os
import threading
import weakref
from pathlib import Path

OPEN_FILES = 256


class Reader:
    """Reads byte ranges from a list of files.

    The first OPEN_FILES files that are read stay open. Any other file is opened for each read. Reads are spread
    uniformly over the files, so no other caching rule would do better.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._descriptors: dict[int, int] = {}
        self._lock = threading.Lock()

    def read(self, number: int, start: int, size: int) -> bytes:
        """Read `size` bytes at offset `start` from the file with index `number`."""
        if number not in self._descriptors:
            with self._lock:
                if number not in self._descriptors and len(self._descriptors) < OPEN_FILES:
                    self._descriptors[number] = os.open(self._paths[number], os.O_RDONLY)
                    weakref.finalize(self, os.close, self._descriptors[number])
        if number in self._descriptors:
            return os.pread(self._descriptors[number], size, start)
        with self._paths[number].open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, start)
