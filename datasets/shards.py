"""Writes and reads shards. A shard is a WebDataset tar file with an index that gives random access.

Each image is stored as two members. `KEY.json` holds its name, its captions, and each caption's token ids and r.
`KEY.moments.npy` holds its moments in float16.
"""

import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from icfg.datasets.reader import Reader
from icfg.runtime.files import checksum, replacing, write_bytes

TAR_BLOCK_BYTES = 512  # A member's header fills one block, and its data is padded to whole blocks.


@dataclass(frozen=True)
class Record:
    """One prepared image: its captions, the token ids and the r of each caption, and the moments of its latent."""

    name: str
    captions: list[str]
    tokens: list[list[int]]
    r: list[float]
    moments: np.ndarray


def index_name(shard: str) -> str:
    """Return the file name of a shard's index."""
    return shard.removesuffix(".tar") + ".index.npy"


def write_array(path: Path, array: np.ndarray) -> None:
    """Write a .npy file atomically."""
    buffer = io.BytesIO()  # Given a real file, np.save ignores a write error in the last buffered block.
    np.save(buffer, array)
    write_bytes(path, buffer.getvalue())


def write_shard(path: Path, records: Iterable[Record]) -> dict[str, str]:
    """Write a shard and its index, and return their checksums by file name. Equal records give equal bytes."""
    import webdataset  # Only preparation needs this package.

    index = []  # Each row holds the start of an image's JSON, the length of that JSON, and the end of its moments.
    with (
        replacing(path) as partial,
        partial.open("wb") as file,
        webdataset.TarWriter(file, encoder=False, mtime=0) as tar,
    ):
        for number, record in enumerate(records):
            text = json.dumps({key: value for key, value in vars(record).items() if key != "moments"}).encode()
            moments = io.BytesIO()
            np.save(moments, np.ascontiguousarray(record.moments, dtype="<f2"))
            start = tar.tarstream.offset + TAR_BLOCK_BYTES  # The JSON starts after the member's header.
            tar.write({"__key__": f"{path.stem}-{number:04d}", "json": text, "moments.npy": moments.getvalue()})
            padding = (-moments.tell()) % TAR_BLOCK_BYTES
            index.append((start, len(text), tar.tarstream.offset - padding))
    index_path = path.with_name(index_name(path.name))
    write_array(index_path, np.array(index, dtype="<i8").reshape(-1, 3))
    return {written.name: checksum(written) for written in (path, index_path)}


class Split:
    """Gives random access to the records in a list of shards.

    It keeps 28 bytes per image in memory. Threads may share it.
    """

    def __init__(self, shards: list[Path], moments_shape: tuple[int, ...]) -> None:
        indices = [np.load(shard.with_name(index_name(shard.name)), allow_pickle=False) for shard in shards]
        self._reader = Reader(shards)
        self._moments_shape = moments_shape
        self._moments_count = int(np.prod(moments_shape))
        self._index = np.concatenate(indices)
        self._shard_of = np.repeat(np.arange(len(shards), dtype=np.int32), [len(index) for index in indices])

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, position: int) -> Record:
        start, json_length, end = self._index[position].tolist()
        data = self._reader.read(int(self._shard_of[position]), start, end - start)
        moments_offset = end - start - 2 * self._moments_count  # A float16 takes 2 bytes.
        moments = np.frombuffer(data, "<f2", self._moments_count, moments_offset)
        return Record(**json.loads(data[:json_length]), moments=moments.reshape(self._moments_shape))
