"""Tell the files of an earlier report, which the next one may replace, from the files of the user."""

import hashlib
import re
from pathlib import Path

# The page and the three files beside it have this text on their first line.
MARK = "Written by icfg report and replaced by the next one"
# Each file in the report's folder holds this text, with a checksum of its name and content in place of the zeros. So a
# table that the user has edited, or a plot that they have copied to another name, is no longer the report's.
BLANK_SEAL = f"Written by icfg report, checksum {'0' * 16}"
_SEAL = re.compile(BLANK_SEAL.replace("0", "[0-9a-f]").encode())


def sealed(name: str, content: bytes) -> bytes:
    """Fill in the checksum of a file that holds `BLANK_SEAL`."""
    blank = BLANK_SEAL.encode()
    checksum = hashlib.sha256(name.encode(errors="replace") + b"\0" + content).hexdigest()[:16]
    return content.replace(blank, blank[:-16] + checksum.encode(), 1)


def is_sealed(path: Path) -> bool:
    """Return whether the path holds a plot or a table just as a report wrote it."""
    if path.suffix not in (".pdf", ".tex") or path.is_symlink() or not path.is_file():
        return False
    try:
        content = path.read_bytes()
    except PermissionError:
        return False
    blank, count = _SEAL.subn(BLANK_SEAL.encode(), content, count=1)
    return count == 1 and sealed(path.name, blank) == content


def is_marked(path: Path) -> bool:
    """Return whether the path holds the page of a report, or one of the three files beside it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.readline(200)
