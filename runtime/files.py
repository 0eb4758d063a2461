"""Files that survive a kill: whole or absent, versioned, checksummed and locked."""

import errno
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from icfg.runtime import nfs
from icfg.runtime.errors import DamagedError, UserError, require

Migration = Callable[[dict[str, Any]], dict[str, Any]]
# write, fsync and close report these errors without a file name.
_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE)


@contextmanager
def naming_write_errors(path: Path | str) -> Iterator[None]:
    """Name `path` in a write error of the block that names no file, such as a full disk or an exceeded quota."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save masks it with a RuntimeError.
        if isinstance(cause, OSError) and cause.errno in _WRITE_ERRNOS and cause.filename is None:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Wrap a write to `path`. Its errors then name `path`, and other ranks see the result after the next collective."""
    with naming_write_errors(path):
        yield
    nfs.record_directory(path.parent)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file replaces `path` atomically."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing_to(path):
            yield partial
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    except OSError as error:
        if str(error.filename) == str(partial):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        with suppress(OSError):  # On a read-only file system, this error would mask the first one.
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically, and make its folder if that is missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(content)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify(path: Path, expected: str) -> None:
    if not path.is_file():
        raise DamagedError(f"{path} is missing")
    if checksum(path) != expected:
        raise DamagedError(f"{path} is damaged: its checksum differs from the recorded one")


def digest(value: object) -> str:
    """Return a short hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Format:
    """A kind of JSON document that states its own name, version and digest.

    Earlier versions are read too. `migrations[n]` turns the content of version n into that of version n + 1.
    """

    def __init__(self, name: str, version: int, migrations: Mapping[int, Migration] | None = None) -> None:
        self.name, self.version, self._migrations = name, version, migrations or {}

    def dumps(self, content: dict[str, Any]) -> str:
        head = {"format": self.name, "version": self.version, "digest": digest(content)}
        return json.dumps(head | content, indent=1) + "\n"

    def loads(self, text: str | bytes, origin: Path) -> dict[str, Any]:
        try:
            content = json.loads(text)
            name, version = content.pop("format"), content.pop("version")
            if name != self.name:
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(f"{origin} is damaged, or is not in the {self.name} format") from None
        require(
            version in range(1, self.version + 1),
            f"{origin} has format version {version}, and this release reads up to {self.version}; upgrade icfg",
        )
        if content.pop("digest", None) != digest(content):
            raise DamagedError(f"{origin} is damaged or was edited: it differs from its digest")
        for earlier in range(version, self.version):
            if earlier in self._migrations:
                content = self._migrations[earlier](content)
        return content

    def write(self, path: Path, content: dict[str, Any]) -> None:
        write_text(path, self.dumps(content))

    def read(self, path: Path) -> dict[str, Any]:
        return self.loads(path.read_bytes(), path)


@contextmanager
def lock(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Lock `path`, and yield whether that succeeded. The lock is released even if the process is killed.

    A shared lock needs the file to exist, and only the right to read it.

    On NFS, the holder sees what earlier holders wrote in the directory of `path` and its ancestors. So do the other
    ranks after the next collective.
    """
    with path.open("rb" if shared else "ab") as file:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            won = True
        except BlockingIOError:
            won = False
        except OSError as error:
            raise UserError(f"cannot lock {path} ({error.strerror}); use a file system that supports flock") from None
        try:
            nfs.revalidate_directories([path.parent])
            nfs.record_directory(path.parent)
            yield won
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may hold a copy of the descriptor.
