"""Preparation keeps resized and re-encoded copies of held-out images out of the training shards."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from jobs import Job, command, flip_a_bit
from PIL import Image

from icfg.datasets import manifest
from icfg.datasets.manifest import Dataset
from icfg.datasets.preparation import duplicates
from icfg.datasets.signatures import compute_signature
from icfg.datasets.sources import Source, open_source
from icfg.runtime.errors import DamagedError, UserError
from icfg.runtime.files import Format

EXPECTED_COPIES = {"train/03.jpg": "val/02.jpg", "train/35.jpg": "test/01.jpg"}


def encode_image(seed, side=32, quality=90):
    pixels, buffer = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(pixels).resize((32, 32)).resize((side, side)).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def write_image(path, seed, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(seed, **options))
    path.with_suffix(".txt").write_text(f"a red photo, number {seed}")


def get_arguments(source, output_directory, *flags):
    return ("prepare", "--config", "smoke", "--source", source, "--out", output_directory, *flags)


def prepare_dataset(source, output_directory, *flags):
    command(*get_arguments(source, output_directory, *flags))
    return Dataset(output_directory)


def list_names(dataset, split):
    return [record.name for record in dataset.split(split)]


def read_files(directory, pattern="**/*"):
    return {path.relative_to(directory): path.read_bytes() for path in directory.glob(pattern) if path.is_file()}


@pytest.fixture
def source(tmp_path):
    """40 training, 4 validation and 4 test images, with EXPECTED_COPIES."""
    for split, first_seed, count in (("train", 0, 40), ("val", 100, 4), ("test", 200, 4)):
        for index in range(count):
            write_image(tmp_path / "source" / split / f"{index:02d}.jpg", first_seed + index)
    write_image(tmp_path / "source/train/03.jpg", 102, side=64)
    write_image(tmp_path / "source/train/35.jpg", 201, quality=60)
    return tmp_path / "source"


def test_copies_are_dropped_and_signatures_follow_shard_order(source, tmp_path, capsys):
    (source / "train/10.jpg").write_bytes(b"not an image")
    dataset = prepare_dataset(source, tmp_path / "data", "--text_cache", "--data.flip", "true")
    assert "left out of training: 2, such as train/03.jpg, a copy of val/02.jpg" in capsys.readouterr().out
    assert (dataset.manifest.dropped_copies, dataset.manifest.kept_copies) == (EXPECTED_COPIES, {})
    assert list(dataset.manifest.skipped) == ["train/10.jpg"]
    assert list_names(dataset, "train") == [f"train/{index:02d}.jpg" for index in range(40) if index not in (3, 10, 35)]
    for split in ("train", "val"):
        expected = [compute_signature((source / name).read_bytes()) for name in list_names(dataset, split)]
        np.testing.assert_array_equal(dataset.load_signatures(split), expected)


def test_copies_of_seeded_validation_images_are_dropped(tmp_path):
    for seed in range(20):
        write_image(tmp_path / "source" / f"{seed:02d}-large.jpg", seed, side=48)
        write_image(tmp_path / "source" / f"{seed:02d}-small.jpg", seed)
    dataset = prepare_dataset(tmp_path / "source", tmp_path / "data")
    train_seeds, val_seeds = ({name[:2] for name in list_names(dataset, split)} for split in ("train", "val"))
    assert dataset.manifest.dropped_copies and train_seeds.isdisjoint(val_seeds) and len(train_seeds | val_seeds) == 20


def test_copies_do_not_count_as_unusable_images(source, tmp_path):
    for index in range(20):
        write_image(source / f"train/{index:02d}.jpg", 200, quality=50 + index)
    dataset = prepare_dataset(source, tmp_path / "data")
    assert (len(dataset.manifest.dropped_copies), dataset.manifest.skipped) == (21, {})


def test_copy_of_validation_image_beyond_limit_is_dropped(source, tmp_path):
    write_image(source / "train/00.jpg", 103, quality=70)
    assert list_names(prepare_dataset(source, tmp_path / "data", "--limit", 2), "train") == ["train/01.jpg"]


def test_training_split_of_only_copies_is_refused(source, tmp_path):
    for index in range(40):
        write_image(source / f"train/{index:02d}.jpg", 100, quality=50 + index % 30)
    with pytest.raises(UserError, match="all training images are resized or re-encoded copies"):
        prepare_dataset(source, tmp_path / "data")


def test_undecodable_test_images_are_reported_then_refused(source, tmp_path, capsys):
    (source / "test/00.jpg").write_bytes(b"not an image")
    prepare_dataset(source, tmp_path / "data")
    assert "cannot be decoded, such as test/00.jpg" in capsys.readouterr().err
    for index in range(10):
        (source / f"test/corrupt-{index}.jpg").write_bytes(b"not an image %d" % index)
    with pytest.raises(UserError, match="11 of the 14 held-out images"):
        prepare_dataset(source, tmp_path / "other")


def test_coco_copies_are_kept_and_counted(tmp_path, capsys):
    (tmp_path / "coco/annotations").mkdir(parents=True)
    for split, seeds, quality in (("train2014", (0, 1, 2), 60), ("val2014", (2, 3), 90)):
        (tmp_path / "coco" / split).mkdir()
        for seed in seeds:
            (tmp_path / "coco" / split / f"{seed}.jpg").write_bytes(encode_image(seed, quality=quality))
        images = [{"id": quality + seed, "file_name": f"{seed}.jpg"} for seed in seeds]
        annotations = [{"id": image["id"], "image_id": image["id"], "caption": "a red photo"} for image in images]
        document = json.dumps({"images": images, "annotations": annotations})
        (tmp_path / f"coco/annotations/captions_{split}.json").write_text(document)
    dataset = prepare_dataset(tmp_path / "coco", tmp_path / "data")
    assert "stay in the published training split: 1, such as train2014/2.jpg" in capsys.readouterr().out
    assert dataset.manifest.kept_copies == {"train2014/2.jpg": "val2014/2.jpg"}
    assert (dataset.manifest.splits["train"].images, dataset.manifest.dropped_copies) == (3, {})


@pytest.mark.parametrize("name", ["train-000000.tar", "signatures/train.npy", "manifest.json"])
def test_rerun_repairs_dataset_with_dropped_copies(source, tmp_path, name):
    dataset = prepare_dataset(source, tmp_path / "data")
    expected = read_files(dataset.folder)
    flip_a_bit(dataset.folder / name)
    with pytest.raises(DamagedError):
        Dataset(dataset.folder).verify("train")
        dataset.load_signatures("train")
    prepare_dataset(source, dataset.folder)
    assert read_files(dataset.folder) == expected


def test_new_test_image_refused_when_finished_and_applied_when_not(source, tmp_path):
    directory = prepare_dataset(source, tmp_path / "data").folder
    expected = read_files(directory)
    write_image(source / "test/04.jpg", 38, quality=70)
    with pytest.raises(UserError, match=r"holds 38 \+ 4 images, and the source lists 37 \+ 4"):
        prepare_dataset(source, directory)
    assert read_files(directory) == expected
    (directory / "manifest.json").unlink()
    assert "train/38.jpg" not in list_names(prepare_dataset(source, directory), "train")


@pytest.mark.parametrize("corrupt_file", ["train-000000.tar", "manifest.json"])
def test_rerun_keeps_copies_in_version_3_dataset(source, tmp_path, monkeypatch, capsys, corrupt_file):
    directory = tmp_path / "data"
    with monkeypatch.context() as patch:
        patch.setattr(duplicates, "find_matches", lambda queries, references: np.full(len(queries), -1))
        prepare_dataset(source, directory)
    content = manifest.FORMAT.read(directory / "manifest.json")
    for key in ("signature_files", "dropped_copies", "kept_copies"):
        del content[key]
    Format("icfg-shards", 3).write(directory / "manifest.json", content)
    shutil.rmtree(directory / "signatures")
    assert Dataset(directory).load_signatures("train") is None
    expected = read_files(directory, "*.tar")
    flip_a_bit(directory / corrupt_file)
    for _ in range(2):
        dataset = prepare_dataset(source, directory)
        assert "in the finished training shards: 2" in capsys.readouterr().err
        assert read_files(directory, "*.tar") == expected and dataset.manifest.plan == content["plan"]
        assert dataset.manifest.kept_copies == EXPECTED_COPIES and len(dataset.load_signatures("train")) == 40


def test_image_unreadable_during_search_is_refused(source, tmp_path):
    def fail_to_read():
        raise OSError("input/output error")

    splits = open_source(source).splits
    splits["val"][2] = replace(splits["val"][2], read=fail_to_read)
    result = duplicates.search_duplicates(Source(splits, {}), keep_copies=False)
    with pytest.raises(UserError, match=r"val/02\.jpg could not be read during the search"):
        result.write_signatures(tmp_path / "data", skipped=())


def test_two_processes_write_same_dataset(source, tmp_path):
    for seed in range(300, 300 + duplicates.BLOCK_SIZE):  # The second process then computes signatures too.
        write_image(source / f"train/20-{seed}.jpg", seed)
    flags = ("--evaluation.metrics", "[]")
    expected = read_files(prepare_dataset(source, tmp_path / "one", *flags).folder)
    Job(get_arguments(source, tmp_path / "two", *flags), tmp_path / "log", 2).succeed()
    assert read_files(tmp_path / "two") == expected
    assert Dataset(tmp_path / "two").manifest.dropped_copies == EXPECTED_COPIES
