"""Finds the archives and shards that cannot be read, so that none of them is ignored silently."""

import posixpath
import re
import shlex
from pathlib import Path

from icfg.datasets.sources.files import Files, suffix_of
from icfg.runtime.errors import UserError

DECOMPRESSORS = {  # By a pattern for the suffix.
    "tar.gz|tgz": "gunzip",
    "tar.bz2|tbz2?": "bunzip2",
    "tar.xz|txz": "unxz",
    "tar.lzma": "unlzma",
    "tar.zstd?|tzst": "unzstd",
    "tar.lz4": "lz4 -dm",
}
COMPRESSED = re.compile(rf"(?i)\.(?:({')|('.join(DECOMPRESSORS)}))$")
ARCHIVE = re.compile(
    r"\.(tar\.[\w.-]+|tgz|tbz2?|txz|tzst|gz|bz2|xz|zst|lz4|zip|7z|rar|parquet|arrow|mds|h5|hdf5|tfrecords?(-\d+-of-\d+)?)$"
)


def refuse_compressed_shards(files: Files, root: Path) -> None:
    """Raise an error that says how to decompress the shards, if any of them is compressed.

    Images are read by offset, which is impossible in a compressed file. A compressed shard is allowed if its
    decompressed copy lies beside it.
    """
    for name in files:
        match = COMPRESSED.search(name)
        if match is None or f"{name[: match.start()]}.tar" in files:
            continue
        written_suffix, program = match[0], list(DECOMPRESSORS.values())[(match.lastindex or 1) - 1]
        path = str(root / name)
        if any(other != name and other.endswith(written_suffix) for other in files):
            pattern = shlex.quote(f"*{written_suffix}")
            command = f"find -L {shlex.quote(str(root))} -name {pattern} -exec {program} {{}} +"
        else:
            command = f"{program} {shlex.quote(path)}"
        raise UserError(
            f"{path} is compressed, and shards are read in place; run `{command}`. If it is not part of the data, "
            "move it out of the source"
        )


def unread_archives(files: Files) -> list[str]:
    """List the archives that are not read but may hold images.

    img2dataset's NAME.parquet is not listed, because it only describes the shard NAME.tar or NAME/.
    """
    shards = {*map(posixpath.dirname, files), *(name[: -len(".tar")] for name in files if suffix_of(name) == ".tar")}
    return [name for name in files if ARCHIVE.search(name.lower()) and name.removesuffix(".parquet") not in shards]
