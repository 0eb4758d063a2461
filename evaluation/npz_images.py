"""Streams the images of an .npz file, as ADM and DiT write it. Nothing here imports torch or unpickles."""

import hashlib
import io
import math
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from icfg.datasets.images import MAX_PIXELS
from icfg.datasets.sources.files import Hashed, suffix_of
from icfg.datasets.sources.items import Item
from icfg.runtime.errors import UserError, require, warn_for_all

IMAGE_MEMBER = "arr_0.npy"
EXPECTED_ARRAY = "expected a uint8 array of shape (N, height, width, 3)"


def is_npz(path: Path) -> bool:
    return suffix_of(path.name) == ".npz" and not path.is_dir()


class NpzImageReader:
    """Reads the images of `arr_0`, or of the file's only array, with one image in memory at a time."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        # A compressed member can only be read forwards. Each pass over the images keeps a stream, by its next index.
        self._streams: list[tuple[int, IO[bytes]]] = []
        with self._translate_errors():
            self._archive = zipfile.ZipFile(path)
            self._member = self._find_member()
            with self._archive.open(self._member) as stream:
                shape = self._read_shape(stream)
                self._header_bytes = stream.tell()
        self.image_count, height, width, _ = shape
        self.image_size, self._image_bytes = (width, height), math.prod(shape[1:])
        actual_bytes = self._archive.getinfo(self._member).file_size - self._header_bytes
        require(
            actual_bytes == math.prod(shape),
            f"{path} is corrupt: expected {math.prod(shape):,} bytes for shape {shape}, got {actual_bytes:,}",
        )
        if {"mu.npy", "sigma.npy"} <= set(self._archive.namelist()):
            warn_for_all(
                f"only the {self.image_count:,} images of {path} are used. ADM's evaluator takes FID from its arrays "
                "mu and sigma, and gets another value; `icfg convert statistics` imports those"
            )

    def list_items(self) -> list[Item]:
        """Return an item for each image, named as DiT names its PNG files. This pass also verifies the member's CRC."""
        items = []
        for index in range(self.image_count):
            file = NpzImageFile(self._image_bytes, hashlib.sha256(self.read_pixels(index)).digest(), self, index)
            items.append(Item(f"{index:06d}.png", (), file.size, file))
        return items

    def read_pixels(self, index: int) -> bytes:
        """Return the RGB bytes of one image. Ascending indices take linear time in total."""
        with self._lock, self._translate_errors():
            if usable := [entry for entry in self._streams if entry[0] <= index]:
                self._streams.remove(nearest := max(usable, key=lambda entry: entry[0]))
                next_index, stream = nearest
            else:
                next_index, stream = 0, self._archive.open(self._member)
                stream.read(self._header_bytes)
            for _ in range(next_index, index + 1):
                pixels = stream.read(self._image_bytes)
            self._streams.append((index + 1, stream))
            return pixels

    def _find_member(self) -> str:
        members = self._archive.namelist()
        if IMAGE_MEMBER in members or len(members) == 1:
            return IMAGE_MEMBER if IMAGE_MEMBER in members else members[0]
        names = [member.removesuffix(".npy") for member in members]
        hint = "; `icfg convert statistics` imports mu and sigma" if "sigma" in names else ""
        raise UserError(f"{self._path}: expected the images in an array named arr_0, got the arrays {names[:10]}{hint}")

    def _read_shape(self, stream: IO[bytes]) -> tuple[int, ...]:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        problem = f"{self._path}, {self._member.removesuffix('.npy')}: {EXPECTED_ARRAY}, got {dtype} of shape {shape}"
        require(dtype == np.uint8, f"{problem}; scale the values to 0..255 and convert them with astype('uint8')")
        is_channels_first = len(shape) == 4 and shape[1] == 3
        hint = "; move the channels with transpose(0, 2, 3, 1)" if is_channels_first else ""
        require(len(shape) == 4 and shape[3] == 3 and min(shape) > 0, problem + hint)
        require(shape[1] * shape[2] <= MAX_PIXELS, f"{problem}; the limit is {MAX_PIXELS:,} pixels per image")
        require(not is_fortran_order, f"{problem} in Fortran order; save np.ascontiguousarray(images)")
        return shape

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise UserError(f"{self._path} is truncated, corrupt or not an .npz file: {error}") from error


@dataclass(frozen=True, slots=True, eq=False)
class NpzImageFile(Hashed):
    """One image of the array as a BMP file, so that it is cropped and resized by the same code as any image file."""

    reader: NpzImageReader
    index: int

    def __call__(self, count: int | None = None) -> bytes:
        image = Image.frombytes("RGB", self.reader.image_size, self.reader.read_pixels(self.index))
        image.save(file := io.BytesIO(), "BMP")
        return file.getvalue()[:count]
