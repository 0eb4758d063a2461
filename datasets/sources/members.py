"""Lists the files inside tar and zip files, so that they are read in place like loose files."""

import os
import posixpath
import re
import tarfile
from collections.abc import Iterable
from pathlib import Path

from icfg.datasets.sources.files import Files, Member, Span, Zip, is_hidden, stored_name, suffix_of
from icfg.datasets.sources.keywords import SPLIT_OF
from icfg.runtime.errors import UserError, require

PADDING_BYTES = 2**20  # This many bytes after the end mark are searched for a second archive.
UTF_8_NAME = 0x800  # The flag of a zip member whose name is marked as UTF-8.


def unpacked(files: Files, archives: Iterable[str]) -> Files:
    """Return the members of these archives. Each archive counts as a folder of its own name."""
    members: Files = {}
    for archive in archives:
        file = files[archive]
        if not isinstance(file, Span):
            raise UserError(f"{archive} is not a readable file")
        inside = _tar_members(file.path) if suffix_of(archive) == ".tar" else _zip_members(file.path)
        members.update((f"{archive}/{name}", inside[name]) for name in sorted(inside))
    return members


def zip_as_folder(path: Path) -> Files:
    """Return a zip file's members by the names that they had in the zipped folder, and so with the same splits."""
    members = _zip_members(str(path))
    top = next(iter(members), "").partition("/")[0]
    has_one_top = all(name.startswith(f"{top}/") for name in members) and not SPLIT_OF.keys() & re.split(
        "[-._ 0-9]", top.lower()
    )
    return {name.removeprefix(f"{top}/") if has_one_top else name: members[name] for name in sorted(members)}


def _zip_members(path: str) -> Files:
    archive = Zip(Path(path))
    members: Files = {}
    for info in archive.file.infolist():
        # macOS and Linux write UTF-8 without marking it, and zipfile then takes it for code page 437.
        written = info.filename if info.flag_bits & UTF_8_NAME else os.fsdecode(info.filename.encode("cp437"))
        name = _member_name(written.replace("\\", "/"))
        if not info.is_dir() and not is_hidden(name):
            require(name not in members, f"{path} holds {name} twice")
            members[name] = Member(archive, info.filename, info.file_size)
    return members


def _member_name(written: str) -> str:
    return stored_name(posixpath.normpath(written)).lstrip("/")


def _tar_members(path: str) -> Files:
    """Return the files of a shard by name. A link has no bytes of its own, so it is listed as missing (None)."""
    members: Files = {}
    try:
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                name = _member_name(member.name)
                if member.isdir() or is_hidden(name):
                    continue
                if member.isfile():
                    require(not members.get(name), f"{path} holds {name} twice")
                    members[name] = Span(path, member.size, member.offset_data)
                else:
                    members.setdefault(name, None)
            # tarfile treats a missing or damaged header as the end of the archive. A real end is a block of zeros.
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no end mark at byte {tar.offset:,}")
            require(
                b"ustar" not in tar.fileobj.read(PADDING_BYTES),
                f"{path} is several tar files joined end to end; give them one by one, or unpack it with `tar -xif`",
            )
    except tarfile.TarError as error:
        raise UserError(f"{path} is truncated, damaged or compressed ({error}); replace or remove it") from None
    return members
