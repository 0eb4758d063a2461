import hashlib
import json
import shutil

import numpy as np
import pytest
from jobs import Job, command, flip_a_bit, rows, smoke, wait_for

from icfg.datasets.arrays import ArrayFolder
from icfg.datasets.images import crop_image
from icfg.datasets.manifest import Dataset
from icfg.evaluation.reference import Reference
from icfg.models.config import OpenClipModel
from icfg.runtime.errors import UserError


def prepare(source, out, *flags):
    return ("prepare", "--config", "smoke", "--source", source, "--out", out, *flags)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_manifest_and_statistics_describe_the_source(photos, tmp_path):
    command(*prepare(photos, out := tmp_path / "out", "--data.resolution", 12))
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["version"] == 4
    assert [(split["images"], split["captions"]) for split in manifest["splits"].values()] == [(70, 140), (6, 12)]
    for name, checksum in manifest["splits"]["train"]["files"].items():
        assert hashlib.sha256((out / name).read_bytes()).hexdigest() == checksum
    assert manifest["r_mean"] == pytest.approx(np.mean([record.r for record in Dataset(out).split("train")]))

    images = np.stack([crop_image(path.read_bytes(), 12) for path in sorted(photos.glob("val/*.jpg"))])
    record = Dataset(out).split("val")[5]
    assert record.captions == ["photo 5 of val", "a red café"]
    np.testing.assert_allclose(record.moments[:3], images[5].transpose(2, 0, 1) / 127.5 - 1, atol=1e-3)
    features = images.reshape(6, 6, 2, 6, 2, 3).mean(axis=(2, 4)).transpose(0, 3, 1, 2).reshape(6, -1) / 255
    stored = Reference.read(out / "statistics" / "pixels.safetensors").tensors
    np.testing.assert_allclose(stored["mean"], features.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(stored["covariance"], np.cov(features, rowvar=False), atol=1e-6)


def test_a_kill_and_a_change_of_process_count_end_with_the_same_shards(tmp_path):
    whole, broken, flags = tmp_path / "whole", tmp_path / "broken", ("--data.scenes", 1200)
    command(*prepare("scenes", whole, *flags))
    job = Job(prepare("scenes", broken, *flags), tmp_path / "log")
    wait_for((broken / "receipts" / "train-000002.json").exists)
    job.kill()
    assert not (broken / "manifest.json").exists()
    kept = (broken / "train-000000.tar").stat().st_mtime_ns
    Job(prepare("scenes", broken, *flags), tmp_path / "log", 2).succeed()
    assert contents(broken) == contents(whole) and (broken / "train-000000.tar").stat().st_mtime_ns == kept
    a, b = (Reference.read(out / "statistics" / "pixels.safetensors").tensors["covariance"] for out in (whole, broken))
    np.testing.assert_allclose(a, b, atol=1e-12)


@pytest.mark.parametrize("name", ["train-000001.tar", "val-000000.index.npy"])
def test_a_damaged_shard_is_refused_before_the_first_step_and_repaired_by_a_rerun(data, tmp_path, name):
    out = shutil.copytree(data, tmp_path / "data")
    flip_a_bit(out / name)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        command(*smoke(tmp_path / "run", out))
    command(*prepare("scenes", out))
    assert contents(out) == contents(data)


def test_shards_of_other_encoders_or_a_later_format_are_refused(data, tmp_path, tiny_encoders):
    for role, folder in tiny_encoders.items():
        with pytest.raises(UserError, match=f"another encoder than encoders.{role}"):
            command(*smoke(tmp_path / "run", data, f"--encoders.{role}", folder))
    with pytest.raises(UserError, match="resolution 16, not 32"):
        command(*smoke(tmp_path / "run", data, "--data.resolution", 32))
    manifest = shutil.copytree(data, tmp_path / "data") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 4', '"version": 5'))
    with pytest.raises(UserError, match="format version 5"):
        command(*smoke(tmp_path / "run", manifest.parent))


def test_a_finished_set_and_foreign_files_are_never_replaced(data, tmp_path):
    out = shutil.copytree(data, tmp_path / "data")
    with pytest.raises(UserError, match="prepared from other"):
        command(*prepare("scenes", out, "--limit", 8))
    shutil.rmtree(out / "receipts")
    with pytest.raises(UserError, match="already holds"):
        command(*prepare("scenes", out))
    assert contents(out) == contents(data)


def test_bad_images_are_named_skipped_and_counted(photos, tmp_path, capsys):
    half = photos / "val" / "03.jpg"
    half.write_bytes(half.read_bytes()[:-200])
    (photos / "train" / "04.txt").unlink()
    (photos / "train" / "05.txt").write_text("word " * 100)
    command(*prepare(photos, tmp_path / "out"))
    printed, manifest = capsys.readouterr(), Dataset(tmp_path / "out").manifest
    assert list(manifest.skipped) == ["train/04.jpg", "val/03.jpg"]
    assert all(name in printed.err for name in manifest.skipped)
    assert "train: 69 images, 137 captions, 1 cut to 77 tokens" in printed.out
    assert Reference.read(tmp_path / "out" / "statistics" / "pixels.safetensors").count == 5


def test_too_many_bad_images_are_an_error_that_mending_them_clears(photos, tmp_path):
    saved = {path: path.read_bytes() for path in sorted(photos.glob("train/*.jpg"))[40:51]}
    for path in saved:
        path.write_bytes(b"not an image")
    with pytest.raises(UserError, match="more than 1%"):
        command(*prepare(photos, tmp_path / "out"))
    for path, content in saved.items():
        path.write_bytes(content)
    command(*prepare(photos, tmp_path / "out"))
    assert Dataset(tmp_path / "out").manifest.splits["train"].images == 70


def test_cached_text_states_are_optional_checked_and_rebuilt(photos, tmp_path, encoder_flags):
    out, flags = tmp_path / "data", [*encoder_flags, "--evaluation.metrics", "[]"]

    def losses(name):
        command(*smoke(tmp_path / name, out, "--train.steps", 10, "--train.preview_every", 0, *flags))
        return [row["loss"] for row in rows(tmp_path / name / "metrics.jsonl")]

    (photos / "train" / "07.txt").write_text("one\ntwo\nthree\n")
    command(*prepare(photos, out, *flags))
    plain = losses("plain")
    Job(prepare(photos, out, "--text_cache", *flags), tmp_path / "log", 2).succeed()
    dataset, encoder = Dataset(out), OpenClipModel(encoder_flags[-1]).load_text_tower()
    cache = ArrayFolder.of_text_states(dataset, 16, dataset.manifest.fingerprints["clip"]).open()
    for position, choice in [(7, 2), (8, 0), (69, 1)]:
        expected = encoder(encoder.token_batch([dataset.split("train")[position].captions[choice]], 16))[0]
        np.testing.assert_allclose(cache.read(position, choice), expected, atol=5e-3)

    flip_a_bit(cache.folder / "train-000001.f16")
    with pytest.raises(UserError, match=r"train-000001\.f16 is damaged"):
        losses("cached")
    command(*prepare(photos, out, "--text_cache", *flags))
    assert plain != losses("cached") == pytest.approx(plain, rel=1e-4)


def test_the_whole_job_runs_on_a_vae_and_a_clip_from_folders(photos, tmp_path, encoder_flags):
    flags = [*encoder_flags, "--evaluation.metrics", "[clip_score,fd_pixels]"]
    command(*prepare(photos, tmp_path / "data", "--limit", 8, *flags))
    assert Dataset(tmp_path / "data").manifest.latent_shape == [4, 8, 8]
    command(*smoke(tmp_path / "run", tmp_path / "data", "--train.steps", 2, *flags))
    assert 0 < rows(tmp_path / "run" / "evaluations.jsonl")[0]["clip_score"] <= 100
