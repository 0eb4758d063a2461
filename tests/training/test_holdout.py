"""`tools/prepare.py --held_out_from`, and the `lineage` flags of the commands that score."""

import json
import shutil

import pytest
from jobs import command, rows
from lineage_cases import (
    UNSCORED,
    build_case,
    downgrade_dataset,
    prepare_data,
    read_captions,
    train_child,
    write_photos,
)
from released import downgrade_run

from icfg.datasets.manifest import Dataset
from icfg.runtime.errors import UserError


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return build_case(tmp_path_factory.mktemp("holdout"))


def make_released_parent(case, directory):
    data = shutil.copytree(case.parent_data, directory / "parent-data")
    command("train", "--config", "smoke", "--data.path", data, "--run_dir", directory / "parent", "--train.steps", 2)
    downgrade_run(directory / "parent")
    downgrade_dataset(data)
    return directory / "parent"


@pytest.mark.parametrize("is_released", [False, True])
def test_seeded_split_takes_parent_validation_images(case, is_released, tmp_path):
    parent = make_released_parent(case, tmp_path) if is_released else case.parent
    for _ in range(2):  # The second call is a rerun on the finished directory.
        data = prepare_data(case.overlapping_source, tmp_path / "data", "--held_out_from", parent)
    train, val = read_captions(data, "train"), read_captions(data, "val")
    unseen = read_captions(case.overlapping_data, "val") - read_captions(case.parent_data, "train")
    available = unseen | read_captions(case.parent_data, "val")
    assert unseen < val <= available and len(val) == min(160 // 20, len(available))
    assert len(train | val) == len(train) + len(val) == 160
    for origin in ("--init_from", "--branch_from"):
        child = train_child(origin, parent, data, tmp_path / origin.strip("-"))
        assert rows(child / "evaluations.jsonl")[-1]["step"] == 3


@pytest.mark.parametrize("flags", [(), ("--validation_only",)])
def test_declared_validation_images_stay_out_of_training(case, flags, tmp_path):
    write_photos(tmp_path / "photos" / "train", range(300, 310))
    write_photos(tmp_path / "photos" / "val", range(115, 125))
    data = prepare_data(tmp_path / "photos", tmp_path / "data", "--held_out_from", case.parent, *flags)
    expected = {f"photo {index}" for index in range(115, 125)} - read_captions(case.parent_data, "train")
    assert read_captions(data, "val") == expected
    assert Dataset(data).manifest.splits["train"].images == (0 if flags else 10)


def test_disjoint_source_is_unchanged(case, tmp_path):
    data = prepare_data(case.parent_source, tmp_path / "data", "--held_out_from", case.parent)
    assert Dataset(data).manifest == Dataset(case.parent_data).manifest


def test_fully_trained_validation_split_is_refused(case, tmp_path):
    indices = sorted(int(caption.split()[1]) for caption in read_captions(case.parent_data, "train"))
    source = write_photos(tmp_path / "photos", indices[:20])
    with pytest.raises(UserError, match="trained on 2 of the 2 validation images, which leaves 0"):
        prepare_data(source, tmp_path / "data", "--held_out_from", case.parent)
    assert not (tmp_path / "data").exists()


def test_evaluate_takes_lineage_flags(case, tmp_path):
    parent = make_released_parent(case, tmp_path)
    moved = (tmp_path / "parent-data").rename(tmp_path / "moved")
    arguments = ("evaluate", parent, "--data.path", case.disjoint_data)
    with pytest.raises(UserError, match="cannot rule out overlap"):
        command(*arguments)
    command(*arguments, "--lineage.data_paths", json.dumps([str(moved)]))
    assert len(rows(parent / "evaluations.jsonl")) == 2


def test_memorization_control_is_checked(case, tmp_path):
    child = train_child("--init_from", case.parent, case.overlapping_data, tmp_path / "child", *UNSCORED)
    with pytest.raises(UserError, match=case.overlap_message):
        command("memorisation", "--checkpoint", child, "--out", tmp_path / "pairs.png")
    command("convert", "export", case.parent, "--out", tmp_path / "export")
    flags = ("--checkpoint", tmp_path / "export", "--data.path", case.disjoint_data, "--out", tmp_path / "pairs.png")
    with pytest.raises(UserError, match="trained on other data"):
        command("memorisation", *flags)
