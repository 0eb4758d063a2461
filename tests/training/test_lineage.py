"""No score or validation loss uses images that the weights or their ancestors were trained on."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from jobs import Job, checkpoint, command, flip_a_bit, rows, steps
from lineage_cases import UNSCORED, build_case, downgrade_dataset, prepare_data, read_captions, train_child
from released import downgrade_checkpoint, downgrade_run

from icfg.datasets.manifest import Dataset
from icfg.runtime.errors import UserError
from icfg.storage.checkpoint import Checkpoint
from icfg.storage.lineage import load_signatures, read_lineage

ORIGINS = ("--init_from", "--branch_from")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return build_case(tmp_path_factory.mktemp("lineage"))


@pytest.fixture
def parent(case, tmp_path):
    """A parent run and its dataset, which the test may change or delete."""
    data = shutil.copytree(case.parent_data, tmp_path / "parent-data")
    command("train", "--config", "smoke", "--data.path", data, "--run_dir", tmp_path / "parent", "--train.steps", 2)
    return tmp_path / "parent"


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("flags", [(), ("--dry_run",), ("--evaluation.every", 0), ("--train.validate_every", 0)])
def test_overlap_is_refused_before_training(case, origin, flags, tmp_path):
    with pytest.raises(UserError, match=case.overlap_message):
        train_child(origin, case.parent, case.overlapping_data, tmp_path, *flags)
    assert not steps(tmp_path) and not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("origin", ORIGINS)
def test_disjoint_data_needs_no_parent_data(case, parent, origin, tmp_path):
    shutil.rmtree(tmp_path / "parent-data")
    child = train_child(origin, parent, case.disjoint_data, tmp_path / "child")
    assert rows(child / "evaluations.jsonl")[-1]["step"] == 3


@pytest.mark.parametrize("origin", ORIGINS)
def test_lineage_survives_deleted_ancestors(case, parent, origin, tmp_path):
    child = train_child(origin, parent, case.disjoint_data, tmp_path / "child")
    shutil.rmtree(parent)
    shutil.rmtree(tmp_path / "parent-data")
    moved = child.rename(tmp_path / "moved")
    command("train", "--resume", moved, "--train.steps", 4, "--train.keep", 1)
    detached = shutil.copytree(checkpoint(moved, 4), tmp_path / "detached")
    command("convert", "export", moved, "--out", tmp_path / "export")
    command("convert", "import", tmp_path / "export", "--config", "smoke", "--out", tmp_path / "imported")
    shutil.rmtree(moved)
    for weights in (detached, detached / "model.safetensors", tmp_path / "export", tmp_path / "imported"):
        data = case.overlapping_data if weights.is_relative_to(detached) else case.renamed_data
        with pytest.raises(UserError, match=case.overlap_message):
            train_child("--init_from", weights, data, tmp_path / "grandchild")
    assert str(tmp_path) not in (tmp_path / "export" / "config.json").read_text()


def test_export_holds_checksums_and_no_thumbnails(case, tmp_path):
    command("convert", "export", case.parent, "--out", tmp_path / "export")
    with np.load(next((tmp_path / "export").glob("training-set-*.npz"))) as stored:
        for split in ("train", "val"):
            expected = Dataset(case.parent_data).load_signatures(split)
            expected[:, :-16] = 0
            assert np.array_equal(stored[split], expected) and expected.any(axis=1).all()


def test_export_needs_data_paths_for_reencoded_copies(case, tmp_path, capsys):
    command("convert", "export", case.parent, "--out", tmp_path / "export")
    child = train_child("--init_from", tmp_path / "export", case.overlapping_data, tmp_path / "child")
    assert "stores only checksums" in capsys.readouterr().err
    with pytest.raises(UserError, match=case.overlap_message):
        command("train", "--resume", child, "--train.steps", 4, "--lineage.data_paths", f"[{case.parent_data}]")


def test_posthoc_export_from_hub_keeps_lineage(case, hub, tmp_path, monkeypatch):
    command("convert", "export", case.parent, "--weights", "ema-0.1", "--out", tmp_path / "export")
    hub.models["owner/model"] = tmp_path / "export"
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=case.overlap_message):
        train_child("--init_from", "owner/model", case.renamed_data, tmp_path / "child")


def test_unscored_child_is_refused_by_every_scorer(case, tmp_path):
    child = train_child("--init_from", case.parent, case.overlapping_data, tmp_path / "child", *UNSCORED)
    assert all("val_loss" not in row for row in rows(child / "metrics.jsonl"))
    command("convert", "export", child, "--out", tmp_path / "export")
    sweep = ("sweep", "solvers", "--out", tmp_path / "sweep", "--checkpoint")
    for arguments in (
        ("evaluate", child),
        ("evaluate", child, "--watch"),
        ("train", "--resume", child, "--train.steps", 4, "--train.validate_every", 1),
        (*sweep, child),
        (*sweep, tmp_path / "export", "--data.path", case.renamed_data),
    ):
        with pytest.raises(UserError, match=case.overlap_message):
            command(*arguments)
    assert not (child / "evaluations.jsonl").exists()


def test_evaluate_on_other_data(case, parent):
    with pytest.raises(UserError, match=case.overlap_message):
        command("evaluate", parent, "--data.path", case.overlapping_data)
    command("evaluate", parent, "--data.path", case.disjoint_data)
    expected = [Dataset(data).manifest.splits["val"].content for data in (case.parent_data, case.disjoint_data)]
    assert [row["protocol"]["prompts"] for row in rows(parent / "evaluations.jsonl")] == expected


def test_two_processes_store_lineage(case, tmp_path):
    arguments = ("train", "--branch_from", case.parent, "--data.path", case.disjoint_data, "--train.steps", 3)
    Job((*arguments, "--run_dir", tmp_path / "child"), tmp_path / "log", count=2).succeed()
    lineage = read_lineage(Checkpoint(checkpoint(tmp_path / "child", 3)))
    for training_set, data in zip(lineage, (case.parent_data, case.disjoint_data), strict=True):
        with np.load(training_set.signature_file) as stored:
            assert np.array_equal(stored["train"], Dataset(data).load_signatures("train"))


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_checkpoints_share_one_signature_file(parent, has_hard_links, monkeypatch):
    def refuse_link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    command("train", "--resume", parent, "--train.steps", 3)
    first, second = parent.glob("checkpoints/*/training-set-*.npz")
    assert first.read_bytes() == second.read_bytes() and first.samefile(second) == has_hard_links


def test_damaged_signatures_are_not_trusted(case, parent, tmp_path):
    flip_a_bit(next(checkpoint(parent, 2).glob("training-set-*.npz")))
    data = (tmp_path / "parent-data").rename(tmp_path / "moved-data")
    with pytest.raises(UserError, match="cannot rule out overlap"):
        train_child("--init_from", parent, case.disjoint_data, tmp_path / "child")
    command("train", "--resume", parent, "--train.steps", 3, "--data.path", data)
    shutil.rmtree(data)
    assert load_signatures(*read_lineage(Checkpoint(checkpoint(parent, 3)))) is not None


@pytest.mark.parametrize("origin", ORIGINS)
def test_released_parent_is_compared_by_latents(case, parent, origin, tmp_path):
    downgrade_run(parent)
    downgrade_dataset(tmp_path / "parent-data")
    with pytest.raises(UserError, match=case.overlap_message):
        train_child(origin, parent, case.overlapping_data, tmp_path / "child")
    child = train_child(origin, parent, case.disjoint_data, tmp_path / "child")
    shutil.rmtree(tmp_path / "parent-data")
    command("train", "--resume", child, "--train.steps", 4)
    assert rows(child / "evaluations.jsonl")[-1]["step"] == 4


def test_released_parent_without_data_fails_closed(case, parent, tmp_path):
    downgrade_run(parent)
    moved = (tmp_path / "parent-data").rename(tmp_path / "moved-data")
    train_child("--branch_from", parent, moved, tmp_path / "same-data")
    with pytest.raises(UserError, match="cannot rule out overlap") as error:
        train_child("--branch_from", parent, case.disjoint_data, tmp_path / "assumed")
    assumption = ("--lineage.assume_disjoint", str(error.value).split("assume_disjoint ")[1].split(".")[0])
    assumed = train_child("--branch_from", parent, case.disjoint_data, tmp_path / "assumed", *assumption)
    with pytest.raises(UserError, match="cannot rule out overlap"):  # The inherited setting names another split.
        train_child("--branch_from", assumed, case.overlapping_data, tmp_path / "next", "--train.steps", 4)
    location = ("--lineage.data_paths", json.dumps([str(moved)]))
    train_child("--branch_from", parent, case.disjoint_data, tmp_path / "located", *location)
    assumption = ("--lineage.assume_disjoint", f"val-{Dataset(case.overlapping_data).manifest.splits['val'].content}")
    with pytest.raises(UserError, match=case.overlap_message):
        train_child("--branch_from", parent, case.overlapping_data, tmp_path / "next", *location, *assumption)


def test_released_export_needs_its_data_for_training(case, tmp_path):
    export = tmp_path / "export"
    command("convert", "export", case.parent, "--out", export)
    downgrade_checkpoint(export)
    with pytest.raises(UserError, match="did not record"):
        train_child("--init_from", export, case.disjoint_data, tmp_path / "child")
    location = ("--lineage.data_paths", json.dumps([str(case.parent_data)]))
    child = train_child("--init_from", export, case.disjoint_data, tmp_path / "child", *location)
    with pytest.raises(UserError, match=case.overlap_message):
        train_child("--init_from", child, case.overlapping_data, tmp_path / "grandchild")


@pytest.mark.parametrize("origin", ORIGINS)
def test_released_child_follows_its_parent(case, parent, origin, tmp_path, capsys):
    child = train_child(origin, parent, case.overlapping_data, tmp_path / "child", *UNSCORED)
    for run in (parent, child):
        downgrade_run(run)
    with pytest.raises(UserError, match=case.overlap_message):
        command("evaluate", child)
    shutil.rmtree(parent)
    command("evaluate", child.rename(parent))  # config.yaml now names the run as its own parent.
    assert "did not record the training data of an ancestor" in capsys.readouterr().out


def test_same_images_with_other_captions_pass(case, tmp_path):
    source = shutil.copytree(case.parent_source, tmp_path / "photos")
    for path in source.glob("*.txt"):
        path.write_text(f"another {path.read_text()}")
    data = prepare_data(source, tmp_path / "data")
    assert not read_captions(data, "val") & read_captions(case.parent_data, "val")
    assert steps(train_child("--init_from", case.parent, data, tmp_path / "child")) == [3]
