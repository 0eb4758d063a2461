"""Stores what torch.compile produced in the user's cache directory, so that a job on another node can reuse it.

Inductor and Triton keep working in their own directories, which are local to the node by default, so that ranks and
jobs never race for small files on a network file system. The only shared file is one archive for each run and rank.

An archive holds pickles and executable code. So it is never stored in the run directory, which users exchange.
"""

import gzip
import os
import stat
from contextlib import suppress
from pathlib import Path

import torch

from icfg.runtime.errors import UserError, describe, require, warn
from icfg.runtime.files import digest, replacing
from icfg.runtime.paths import get_cache_directory

MAX_CACHE_BYTES = 2 * 2**30
SUFFIX = ".artifacts.gz"


class CompileCache:
    """The archive of one rank of one run. Each rank needs its own, because Inductor's keys include the device index.

    A failure to load or save is a warning, because it only costs a compilation.
    """

    def __init__(self, run_directory: Path, rank: int) -> None:
        key = digest([str(run_directory.resolve()), rank, torch.__version__, os.geteuid()])
        self.path = get_cache_directory() / "compiled" / f"{key}{SUFFIX}"
        self._saved_size = 0

    def load(self) -> None:
        """Copy the archive's entries into Inductor's cache directory. Call this before anything is compiled."""
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                require(
                    status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH),
                    f"expected a file that only uid {os.geteuid()} can write, "
                    f"got owner {status.st_uid} and mode {stat.filemode(status.st_mode)}",
                )
                artifacts = gzip.decompress(file.read())  # This verifies the archive's CRC.
            torch.compiler.load_cache_artifacts(artifacts)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except Exception as error:  # gzip, zlib and torch raise unrelated types.
            warn(f"ignoring the compiled code in {self.path}: {describe(error)}")

    def save(self) -> None:
        """Write the entries that this process has compiled or reused, if any were added since the last call."""
        artifacts, _ = torch.compiler.save_cache_artifacts() or (b"", None)
        if len(artifacts) <= self._saved_size:
            return
        self._saved_size = len(artifacts)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as partial:
                partial.touch(mode=0o600)
                partial.write_bytes(gzip.compress(artifacts, compresslevel=1))
            evict_oldest_archives(self.path.parent, MAX_CACHE_BYTES)
        except (UserError, OSError) as error:
            warn(
                f"the compiled code was not saved, so a job on another node will compile again ({describe(error)}); "
                "set ICFG_CACHE_DIR to a writable directory that all nodes share"
            )


def evict_oldest_archives(directory: Path, max_bytes: int) -> None:
    """Delete the least recently written archives until the rest fit in `max_bytes`. Other jobs may do so too."""
    files = []
    for path in directory.glob(f"*{SUFFIX}*"):  # This includes the partial file of a killed job.
        with suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(files, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)
