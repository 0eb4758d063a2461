"""Finds the files that hold the same bytes, and reads as little of them as possible."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain

from icfg.datasets.sources.files import Hashed, Stored
from icfg.runtime.errors import UserError

HEAD_BYTES = 4096
THREADS = 8  # Threads hide the latency of network storage.
FILES_PER_TASK = 256


def identify(files: Iterable[Stored]) -> dict[Stored | None, bytes]:
    """Return the SHA-256 of each file that has a copy.

    A file is read in full only if another file has the same size and the same first bytes.
    """
    distinct = dict.fromkeys(files)
    sizes = Counter(file.size for file in distinct)
    same_head = _repeated_hashes([file for file in distinct if sizes[file.size] > 1], HEAD_BYTES)
    return dict(_repeated_hashes(list(same_head), None).items())


def find_copies(files: Collection[Stored], originals: Collection[Stored]) -> dict[Stored, Stored]:
    """Map each of `files` that has the same bytes as one of `originals` to that original.

    Empty files are ignored, because they are not images.
    """
    sizes = ({file.size for file in files} & {file.size for file in originals}) - {0}
    hashes = identify(file for file in (*files, *originals) if file.size in sizes)
    by_hash = {hashes[file]: file for file in originals if file in hashes}
    return {file: by_hash[hashes[file]] for file in files if hashes.get(file) in by_hash}


def _repeated_hashes(files: list[Stored], byte_count: int | None) -> dict[Stored, bytes]:
    """Hash the first `byte_count` bytes of each file (all, if None). Keep the files that share a size and a hash."""
    tasks = [files[start : start + FILES_PER_TASK] for start in range(0, len(files), FILES_PER_TASK)]
    with ThreadPoolExecutor(THREADS) as pool:
        hashes = dict(chain.from_iterable(pool.map(partial(_hash_files, byte_count=byte_count), tasks)))
    counts = Counter((file.size, digest) for file, digest in hashes.items())
    return {file: digest for file, digest in hashes.items() if counts[file.size, digest] > 1}


def _hash_files(files: list[Stored], byte_count: int | None) -> list[tuple[Stored, bytes]]:
    hashes = []
    for file in files:
        with suppress(UserError, OSError):  # Preparation will report and skip a file that cannot be read.
            digest = file.sha256 if isinstance(file, Hashed) else hashlib.sha256(file(byte_count)).digest()
            hashes.append((file, digest))
    return hashes
