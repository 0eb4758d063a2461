"""Images without captions as `evaluation.reference`, against the same images prepared with captions."""

import json
import shutil

import numpy as np
import pytest
from image_scoring import make_images, score_images, write_images, write_numbered_images
from jobs import Job, command, rows

from icfg.evaluation import Reference, extractors, image_reference
from icfg.runtime.errors import UserError

PIXELS = ("--evaluation.metrics", "[fd_pixels]")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ICFG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def samples(tmp_path):
    return write_numbered_images(tmp_path / "samples", make_images(12))


@pytest.fixture
def reference_flags(tmp_path):
    return [*PIXELS, "--evaluation.reference", write_numbered_images(tmp_path / "real", make_images(10, seed=1))]


@pytest.fixture
def cmmd_flags(tiny_encoders, monkeypatch):
    monkeypatch.setattr(extractors, "CMMD_VISION", {"image_size": 14})
    return ["--evaluation.metrics", "[cmmd,fd_pixels]", "--evaluation.cmmd.model", tiny_encoders["clip"]]


def prepare_with_captions(directory, output_directory, flags):
    source = shutil.copytree(directory, directory.with_name("captioned"))
    for path in list(source.rglob("*.png")):
        path.with_suffix(".txt").write_text("a red circle")
    command("prepare", "--config", "smoke", "--source", source, "--out", output_directory, "--validation_only", *flags)
    return output_directory


@pytest.mark.parametrize("kind", ["directory", "npz"])
def test_reference_images_equal_prepared_data(samples, cmmd_flags, tmp_path, kind):
    sizes = [(40, 30)] * 9 if kind == "npz" else [(30 + index, 50 - 3 * index) for index in range(9)]
    images = [make_images(1, size, 1 + index)[0] for index, size in enumerate(sizes)]
    reference = write_numbered_images(tmp_path / "real", images)
    expected = score_images(
        samples, "--data.path", prepare_with_captions(reference, tmp_path / "data", cmmd_flags), *cmmd_flags
    )
    if kind == "npz":
        np.savez_compressed(reference := tmp_path / "real.npz", np.stack(images))
    actual = score_images(samples, "--evaluation.reference", reference, "--data.resolution", 16, *cmmd_flags)
    for name in ("cmmd", "fd_pixels"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-6) and actual[name] > 0


def test_default_resolution_is_sample_size(samples, reference_flags, data):
    def get_resolution(*flags):
        return score_images(samples, *reference_flags, *flags)["protocol"]["references"]["pixels"]["resolution"]

    assert get_resolution() == 32
    assert get_resolution("--data.path", data) == get_resolution("--config", "smoke") == 16
    assert get_resolution("--data.path", data, "--data.resolution", 24) == 24


def test_cache_is_keyed_by_content(samples, reference_flags, cache_directory, tmp_path, monkeypatch):
    expected = score_images(samples, *reference_flags)
    moved = shutil.copytree(tmp_path / "real", tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.delattr(image_reference, "compute_reference")
        assert score_images(samples, *PIXELS, "--evaluation.reference", moved) == expected
    (cache_path,) = cache_directory.glob("references/*.safetensors")
    cache_path.write_bytes(b"corrupt")
    assert score_images(samples, *reference_flags) == expected
    write_images(tmp_path / "real", ["000003.png"], make_images(1, seed=9))
    changed = score_images(samples, *reference_flags)
    assert changed["fd_pixels"] != expected["fd_pixels"] and changed["protocol"] != expected["protocol"]


def test_unwritable_cache_only_warns(samples, reference_flags, cache_directory, capsys):
    expected = score_images(samples, *reference_flags)
    shutil.rmtree(cache_directory)
    cache_directory.touch()
    assert score_images(samples, *reference_flags) == expected and "not cached" in capsys.readouterr().err


def test_two_ranks_equal_one(reference_flags, cache_directory, tmp_path):
    np.savez_compressed(samples := tmp_path / "samples.npz", make_images(12))
    flags = [*reference_flags, "--evaluation.batch_size", 5]
    Job(("evaluate", "--images", samples, "--json", tmp_path / "two.json", *flags), tmp_path / "log", 2).succeed()
    assert json.loads((tmp_path / "two.json").read_text()) == score_images(samples, *flags)


def test_run_is_scored_against_reference_images(trained, reference_flags, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    command("evaluate", run, "--step", "last", *reference_flags)
    *_, own_row, new_row = rows(run / "evaluations.jsonl")
    assert [row["protocol"]["references"]["pixels"]["count"] for row in (own_row, new_row)] == [8, 10]


def test_adm_statistics_are_reported_unused(samples, tmp_path, capsys):
    np.savez(tmp_path / "real.npz", arr_0=make_images(12), mu=np.zeros(2), sigma=np.eye(2))
    actual = score_images(samples, *PIXELS, "--evaluation.reference", tmp_path / "real.npz")
    assert actual["fd_pixels"] == pytest.approx(0, abs=1e-6) and "only the 12 images" in capsys.readouterr().err


def test_unprepared_data_path_names_reference_flag(samples):
    with pytest.raises(UserError, match=r"has no manifest\.json.* --evaluation\.reference"):
        score_images(samples, "--data.path", samples)


def test_prepare_without_captions_names_reference_flag(samples, tmp_path):
    with pytest.raises(UserError, match=rf"--evaluation\.reference {samples}"):
        command("prepare", "--config", "smoke", "--source", samples, "--out", tmp_path / "data", "--validation_only")


def test_limited_reference_spans_classes(samples, cmmd_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(extractors.CmmdEmbeddings, "reference_limit", 8)
    names = [f"{category}_{index}.png" for category in ("cat", "dog") for index in range(8)]
    images = make_images(16, seed=1) // 8 + np.repeat(np.uint8([0, 200]), 8)[:, None, None, None]
    data = prepare_with_captions(write_images(tmp_path / "real", names, images), tmp_path / "data", cmmd_flags)
    reference = Reference.read(next(data.glob("statistics/cmmd-*")))
    cats = write_numbered_images(tmp_path / "cats", images[:8])
    actual = score_images(cats, "--data.path", data, *cmmd_flags)
    assert reference.count == 8 and actual["protocol"]["references"]["cmmd"]["subset seed"] == 0
    assert actual["cmmd"] > 1e-3  # It is 0 if the reference is the first 8 names.
