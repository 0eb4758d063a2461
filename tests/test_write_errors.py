"""A failed write names its path. The kernel fails the writes here, through the limit on a file's size."""

import errno
import io
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from icfg.datasets.shards import Record, write_shard
from icfg.runtime import files, processes
from icfg.runtime.errors import UserError, describe
from icfg.storage.checkpoint import write_checkpoint
from icfg.storage.grids import captioned_grid
from icfg.storage.metadata import CheckpointMetadata
from icfg.storage.records import Records
from icfg.storage.samples import Sample, SampleFolder

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
RECORD = Record("a", ["a"], [[1]], [1.0], np.zeros((8, 32, 32)))


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def save_with_torch(path):
    with files.replacing(path) as partial, partial.open("wb") as file:
        torch.save({"weight": torch.ones(10_000)}, file)


def save_checkpoint(path):
    write_checkpoint(path.parent, CheckpointMetadata(), {"model": {"weight": torch.ones(1000)}})


WRITERS = {
    "config.yaml": lambda path: files.write_text(path, "a" * 2000),
    "metrics.jsonl": lambda path: Records(path).append({"text": "a" * 2000}),
    "train-000000.tar": lambda path: write_shard(path, [RECORD]),
    "step-1/model.safetensors": save_checkpoint,
    "weights.pth": save_with_torch,
    "preview.png": lambda path: captioned_grid([NOISE], ["noise"]).save(path),
    "000000.png": lambda path: SampleFolder(path.parent, {}).save({Sample("a", 0, 0): NOISE}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_failed_write_names_path(tmp_path, name):
    with pytest.raises((OSError, UserError)) as raised, limit_file_size(1000):
        WRITERS[name](tmp_path / name)
    message = describe(raised.value)
    assert message.startswith(f"{tmp_path / name}: ") and os.strerror(errno.EFBIG) in message


def test_full_disk_during_shard_index_is_reported(tmp_path):
    (tmp_path / ".a.index.npy.partial").symlink_to("/dev/full")
    with pytest.raises(OSError) as raised:
        write_shard(tmp_path / "a.tar", [RECORD])
    assert describe(raised.value) == f"{tmp_path / 'a.index.npy'}: {os.strerror(errno.ENOSPC)}"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO])
def test_error_deferred_to_fsync_names_path_and_keeps_old_file(tmp_path, monkeypatch, code):
    """NFS reports an exceeded quota only when the data is flushed."""

    def fail_fsync(descriptor):
        raise OSError(code, os.strerror(code))

    (path := tmp_path / "run.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError) as raised:
        files.write_text(path, "new")
    assert describe(raised.value) == f"{path}: {os.strerror(code)}"
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_read_only_file_system_names_target_path(tmp_path, monkeypatch):
    def fail_read_only(path, *arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(Path, "open", fail_read_only)
        patch.setattr(Path, "unlink", fail_read_only)
        files.write_text(tmp_path / "a.json", "")
    assert describe(raised.value) == f"{tmp_path / 'a.json'}: {os.strerror(errno.EROFS)}"


@pytest.mark.parametrize("error", [ConnectionResetError(errno.ECONNRESET, "reset"), OSError(errno.EIO, "I/O", "input")])
def test_read_error_is_not_attributed_to_output(tmp_path, error):
    with pytest.raises(OSError) as raised, files.replacing(tmp_path / "output"):
        raise error
    assert str(tmp_path) not in describe(raised.value)


def test_full_standard_output_is_named(monkeypatch):
    with Path("/dev/full").open("wb", buffering=0) as device, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", io.TextIOWrapper(device, write_through=True))
        with pytest.raises(OSError, match="standard output"):
            processes.say("a")
