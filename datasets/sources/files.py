"""Reading bytes where they are: in a file of their own, in a tar or zip file, or in memory."""

import json
import os
import stat
import threading
import unicodedata
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from icfg.runtime.errors import UserError, require
from icfg.runtime.texts import decode

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
MAX_TABLE_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class Span:
    """A whole file, or a member of a tar file. It holds no file open."""

    path: str
    size: int
    offset: int = 0

    @property
    def is_in_tar(self) -> bool:
        return self.offset > 0  # A member's bytes come after its header.

    def __call__(self, count: int | None = None) -> bytes:
        """Read all of its bytes, or the first `count`."""
        size = min(self.size, count or self.size)
        descriptor = os.open(self.path, os.O_RDONLY)  # A buffered file takes several times as long for a caption.
        try:
            data = os.pread(descriptor, size, self.offset)
        finally:
            os.close(descriptor)
        require(len(data) == size, f"{self.path} has become shorter since it was listed")
        return data


class Zip:
    """An open zip file, shared by its members."""

    def __init__(self, path: Path) -> None:
        try:
            self.file = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise UserError(f"{path} is not a whole zip file; download it again") from None
        self.lock = threading.Lock()  # ZipFile's own lock does not cover opening a member

    def find(self, name: str) -> "Member | None":
        info = self.file.NameToInfo.get(name)
        return Member(self, name, info.file_size) if info else None


@dataclass(frozen=True, slots=True)
class Member:
    """A file inside a zip file."""

    archive: Zip
    name: str
    size: int

    def __call__(self, count: int | None = None) -> bytes:
        """Read all of its bytes, or the first `count`."""
        try:
            with self.archive.lock, self.archive.file.open(self.name) as file:
                return file.read(count or self.size)
        except Exception as error:  # Each compression method raises its own type of error.
            raise UserError(f"{self.name} cannot be read from {self.archive.file.filename}: {error}") from error


@dataclass(frozen=True, slots=True, eq=False)
class InMemory:
    """The bytes of an image that a source holds in memory."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def __call__(self, count: int | None = None) -> bytes:
        return self.data[:count]


@dataclass(frozen=True, slots=True, eq=False)
class Hashed:
    """A file that is slow to reach out of order. Its checksum is taken when it is listed."""

    size: int
    sha256: bytes

    def __call__(self, count: int | None = None) -> bytes:
        raise NotImplementedError


Stored = Span | Member | InMemory | Hashed
Tree = dict[str, str]  # Paths by their relative names, in the order of those names.
Files = dict[str, Stored | None]  # Files by their relative names. None stands for a broken link.


def find_file(path: str | Path | None) -> Span | None:
    """Return the regular file at `path`, if there is one."""
    try:
        status = os.stat(path or "")  # noqa: PTH116 (a Path for each image doubles the listing time)
    except (OSError, ValueError):
        return None
    return Span(str(path), status.st_size) if stat.S_ISREG(status.st_mode) else None


def walk(root: Path) -> Tree:
    """List every visible file below `root`, following symbolic links."""
    tree: Tree = {}
    for name, path in sorted(_descend(root, "", frozenset())):
        require(name not in tree, f"{root} holds two files named {name}, with accents encoded differently")
        tree[name] = path
    return tree


def list_files(root: Path) -> Files:
    return {name: find_file(path) for name, path in walk(root).items()}


def _descend(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[tuple[str, str]]:
    if (real := folder.resolve()) in ancestors:
        return
    for entry in list(os.scandir(folder)):
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _descend(Path(entry.path), f"{prefix}{entry.name}/", ancestors | {real})
        else:
            yield stored_name(prefix + entry.name), entry.path


def stored_name(name: str) -> str:
    """Return a file's name in a printable form that is the same on every file system and in every locale."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def listed_name(written: str, where: object) -> str:
    """Normalise the name of a file that a table lists. It must lie in the table's folder or below it."""
    path = PurePosixPath(unicodedata.normalize("NFC", written).strip().replace("\\", "/"))
    require(path.parts, f"{where} has no file name")
    outside = path.is_absolute() or path.parts[0].endswith(":") or ".." in path.parts
    require(not outside, f"{where}: {written!r} leaves the folder; give a relative name without '..'")
    return str(path)


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def suffix_of(name: str) -> str:
    """Return a name's last suffix in lower case, with its dot, or else an empty string."""
    _, dot, suffix = name.rpartition(".")
    return f".{suffix.lower()}" if dot and "/" not in suffix else ""


def base_stem(name: str) -> str:
    """Return a file's own name in lower case, without its suffix."""
    return name.rpartition("/")[2].lower().rpartition(".")[0]


def check_size(file: Stored, limit: int, name: object) -> None:
    if file.size > limit:
        raise UserError(f"{name} has {file.size:,} bytes; the limit is {limit // 2**20:,} MiB")


def read_text(file: Stored | None, name: object, limit: int = MAX_TABLE_BYTES) -> str:
    """Read a text file, and make every line end in a line feed."""
    if file is None:
        raise UserError(f"{name} is not a readable file")
    check_size(file, limit, name)
    return decode(file(), name).replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, name: object, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{name}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{where} is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise UserError(f"{name}, line {first_line}: the JSON nests too deeply or holds too long a number") from None
