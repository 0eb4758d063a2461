"""The text cache that preparation writes with the shards on a CPU."""

import shutil

import numpy as np
import pytest
from jobs import Job, command, flip_a_bit

from icfg.datasets.arrays import ArrayFolder
from icfg.datasets.manifest import Dataset
from icfg.datasets.preparation import encoding
from icfg.models.clip import ClipText
from icfg.models.config import OpenClipModel


@pytest.fixture
def make_arguments(photos, tiny_encoders):
    """Return a function that gives the arguments of `prepare`. The source has uneven caption counts and a bad image."""
    (photos / "train" / "07.txt").write_text(f"one\ntwo\n{'very ' * 90}long\n")
    (photos / "train" / "03.jpg").write_bytes(b"not an image")
    flags = ("--config", "smoke", "--encoders.clip", tiny_encoders["clip"], "--evaluation.metrics", "[]")
    return lambda output_directory, *extra: ("prepare", *flags, "--source", photos, "--out", output_directory, *extra)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_one_pass_gives_r_and_states(make_arguments, tiny_encoders, tmp_path, monkeypatch):
    encoded_captions, embed_with_states = [], ClipText.embed_with_states

    def record_captions(self, captions, length):
        encoded_captions.extend(captions)
        return embed_with_states(self, captions, length)

    monkeypatch.setattr(ClipText, "embed_with_states", record_captions)
    monkeypatch.setattr(encoding, "CAPTION_GROUP_SIZE", 25)
    command(*make_arguments(tmp_path / "data", "--text_cache"))
    dataset, encoder = Dataset(tmp_path / "data"), OpenClipModel(tiny_encoders["clip"]).load_text_tower()
    assert len(encoded_captions) == sum(split.captions for split in dataset.manifest.splits.values())

    cache = ArrayFolder.of_text_states(dataset, 16, encoder.fingerprint).open()
    for index, record in enumerate(dataset.split("train")):
        actual = [cache.read(index, caption_index) for caption_index in range(len(record.captions))]
        expected = encoder.tower(encoder.token_batch(record.captions, 16))
        np.testing.assert_allclose(actual, expected, rtol=2**-11, atol=1e-5)  # The cache holds float16.


def test_cache_added_later_has_same_bytes(make_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "CAPTION_GROUP_SIZE", 25)
    command(*make_arguments(tmp_path / "inline", "--text_cache"))
    command(*make_arguments(tmp_path / "later"))
    command(*make_arguments(tmp_path / "later", "--text_cache"))
    assert read_files(tmp_path / "later") == read_files(tmp_path / "inline")


def test_interrupted_cache_resumes_in_two_processes(make_arguments, tmp_path):
    command(*make_arguments(tmp_path / "complete", "--text_cache"))
    interrupted = shutil.copytree(tmp_path / "complete", tmp_path / "interrupted")
    # Shard 1 was interrupted between its own receipt and that of its states, and shard 2 before both.
    for pattern in ("manifest.json", "text-states-16/train-00000[12].*", "receipts/train-000002.json", "val-*"):
        for path in list(interrupted.glob(pattern)):
            path.unlink()
    Job(make_arguments(interrupted, "--text_cache"), tmp_path / "log", 2).succeed()
    assert read_files(interrupted) == read_files(tmp_path / "complete")


def test_shard_repair_keeps_existing_cache(make_arguments, tmp_path):
    command(*make_arguments(tmp_path / "data", "--text_cache"))
    states = tmp_path / "data" / "text-states-16" / "train-000001.f16"
    expected_files, expected_mtime = read_files(tmp_path / "data"), states.stat().st_mtime_ns
    flip_a_bit(tmp_path / "data" / "train-000001.tar")
    command(*make_arguments(tmp_path / "data", "--text_cache"))
    assert read_files(tmp_path / "data") == expected_files and states.stat().st_mtime_ns == expected_mtime
