"""What users stored with commit 1b2b2a1 goes on as it would have there. make_version_1.py says what the archive holds.

On the machine that made it the results are equal bit for bit. The tolerances are for another CPU's or torch's rounding.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import checkpoint, command, rows, steps, untimed
from PIL import Image
from safetensors.torch import load_file

from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError
from icfg.storage.records import Records
from icfg.storage.scores import read_scores


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("version_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("name", "kept"), [("run", [10, 13, 20]), ("tuned", [3, 10])])
def test_a_half_finished_run_ends_with_the_same_weights_logs_and_scores(stored, capsys, name, kept):
    run, finished = stored / name, stored / "finished" / name
    command("train", "--resume", run, "--data.path", stored / "data")
    output = capsys.readouterr()
    assert "reading text states" in output.out and not output.err and steps(run) == kept
    ours, theirs = (load_file(folder / "ema.safetensors") for folder in (checkpoint(run, kept[-1]), finished))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    for ours, theirs in zip(untimed(run / "metrics.jsonl"), untimed(finished / "metrics.jsonl"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    scores = (read_scores(Records(folder / "evaluations.jsonl")) for folder in (run, finished))
    for ours, theirs in zip(*scores, strict=True):
        assert (ours["step"], ours["protocol"]) == (theirs["step"], theirs["protocol"])
        assert ours["fd_pixels"] == pytest.approx(theirs["fd_pixels"], rel=1e-2)


def test_the_export_gives_the_same_images(stored):
    ours = Pipeline.from_pretrained(stored / "export")(["circle"] * 2, seed=0)
    theirs = [np.asarray(Image.open(stored / "samples" / f"00000{number}.png"), dtype=int) for number in range(2)]
    assert np.abs(np.asarray(ours, dtype=int) - theirs).max() <= 1 < np.abs(theirs[0] - theirs[1]).max()


def test_a_rerun_of_sampling_knows_the_images(stored):
    index = stored / "samples" / "samples.jsonl"
    index.write_text(index.read_text().replace("/tmp/icfg-version-1", str(stored)))
    command("sample", "--checkpoint", stored / "export", "--prompt", "circle", "--repeat", 3, "--out", index.parent)
    assert [(row["file"], row["seed"]) for row in rows(index)] == [(f"00000{seed}.png", seed) for seed in range(3)]


def test_a_rerun_of_preparation_keeps_shards_receipts_text_states_and_statistics(stored):
    before = files_of(stored / "data")
    command("prepare", "--config", "smoke", "--source", stored / "photos", "--out", stored / "data", "--text_cache")
    changed = {path.name for path, content in files_of(stored / "data").items() if before.get(path) != content}
    assert changed <= {"manifest.json", "contact_sheet.png", "train.npy", "val.npy"}  # It adds the signatures.
    command("train", "--resume", stored / "run", "--data.path", stored / "data")
    assert [row["step"] for row in rows(stored / "run" / "evaluations.jsonl")] == [10, 20]


def test_a_run_is_scored_and_reported(stored):
    command("evaluate", stored / "run", "--data.path", stored / "data")
    assert [row["step"] for row in rows(stored / "run" / "evaluations.jsonl")] == [10, 13]
    command("report", stored / "run", stored / "tuned", "--out", stored / "report.html")
    assert "FD-pixels" in (stored / "report.md").read_text()


def test_a_run_whose_checkpoints_are_missing_does_not_begin_again(stored):
    shutil.rmtree(stored / "run" / "checkpoints")
    with pytest.raises(UserError, match="missing or empty"):
        command("train", "--resume", stored / "run", "--data.path", stored / "data")


def test_a_config_with_keep_does_not_prune_what_the_run_had_kept(stored):
    (stored / "keep.yaml").write_text("train: {keep: 1, steps: 40}\nevaluation: {metrics: []}")
    command("train", "--resume", stored / "run", "--config", stored / "keep.yaml", "--data.path", stored / "data")
    assert steps(stored / "run") == [10, 40]
