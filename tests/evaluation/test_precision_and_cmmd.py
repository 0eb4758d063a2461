import json
import math
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import command
from PIL import Image
from scipy.spatial.distance import cdist

from icfg.datasets.images import crop_image
from icfg.evaluation import METRICS, Reference, extractors, gaussian_mmd, neighbours
from icfg.runtime.errors import UserError

RANDOM = np.random.RandomState(0)  # Its stream is frozen, so the reference values below stay valid.
REAL, FAKE = RANDOM.normal(size=(700, 16)), 0.3 + 0.8 * RANDOM.normal(size=(600, 16))


def reduced(name, fake, real, **settings):
    reference = Reference({"features": torch.tensor(real)}, {"extractor": "test"}, len(real))
    return METRICS.entries[name](**settings).reduce(torch.tensor(fake), reference)


def unit(features):
    return features / np.linalg.norm(features, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("suffix", "settings", "inside"),
    [
        ("", {}, (566, 241)),
        ("", {"neighbours": 5}, (583, 306)),
        ("_dinov2", {}, (583, 306)),
        ("_dinov2", {"neighbours": 3}, (566, 241)),
    ],
)
def test_precision_and_recall_equal_those_of_prdc(settings, inside, suffix):
    """The counts are those of prdc 0.2's compute_prdc on the same features. dgm-eval's default gives those of k=5."""
    assert reduced(f"precision{suffix}", FAKE, REAL, **settings) == inside[0] / 600
    assert reduced(f"recall{suffix}", FAKE, REAL, **settings) == inside[1] / 700


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 9))
def test_they_follow_their_definition_in_blocks_of_any_size_and_with_repeated_images(seed, k, block):
    rng = np.random.default_rng(seed)
    pool = rng.normal(size=(12, 3)) + 100
    real, fake = pool[rng.integers(8, size=11)], pool[rng.integers(4, 12, size=7)]
    expected = (cdist(fake, real) <= np.sort(cdist(real, real))[:, k]).any(axis=1).mean()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "ROWS_AT_ONCE", block)
        assert reduced("precision", fake, real, neighbours=k) == expected


def test_dropping_a_mode_costs_recall_and_inventing_one_costs_precision():
    both = np.concatenate([REAL[:300], REAL[300:600] + 50])
    assert (reduced("precision", REAL[:300], both), reduced("recall", REAL[:300], both)) == (1, 0.5)
    assert (reduced("precision", both, REAL[:300]), reduced("recall", both, REAL[:300])) == (0.5, 1)


def test_cmmd_equals_that_of_cmmd_pytorch():
    """The value is that of distance.mmd in sayakpaul/cmmd-pytorch at f7673a9, on the same features."""
    assert reduced("cmmd", unit(FAKE), unit(REAL)) == pytest.approx(1.440270604212479, rel=1e-9)


def test_the_mmd_of_two_points_has_a_closed_form():
    assert gaussian_mmd(np.zeros((3, 2)), np.full((5, 2), [3, 4])) == pytest.approx(2000 * (1 - math.exp(-25 / 200)))


def test_the_distance_is_named_cmmd_only_with_its_own_model(photos, tiny_encoders, tmp_path, monkeypatch):
    clip, data = tiny_encoders["clip"], tmp_path / "data"
    flags = ["--evaluation.metrics", "[cmmd,clip_mmd]", "--evaluation.cmmd.model", clip, "--encoders.clip", clip]
    prepare = ["prepare", "--config", "smoke", "--source", photos, "--out", data, *flags]
    with pytest.raises(UserError, match=r"CMMD is defined by .* is another model; the metric clip_mmd"):
        command(*prepare)
    assert extractors.CMMD_VISION.items() <= open_clip.get_model_config("ViT-L-14-336")["vision_cfg"].items()

    monkeypatch.setattr(extractors, "CMMD_VISION", {"image_size": 14})
    command(*prepare)
    command("evaluate", "--images", photos / "train", "--data.path", data, "--json", tmp_path / "s.json", *flags)
    scores = json.loads((tmp_path / "s.json").read_text())
    assert {name: info["label"] for name, info in scores["metric_info"].items()} == {
        "cmmd": "CMMD",
        "clip_mmd": "CLIP-MMD",
    }

    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{Path(clip)}")

    def embed(folder):
        images = [Image.fromarray(crop_image(path.read_bytes(), 16)) for path in folder.glob("*.jpg")]
        with torch.no_grad():
            return model.eval().encode_image(torch.stack(list(map(preprocess, images))), normalize=True).double()

    a, b = embed(photos / "train"), embed(photos / "val")
    means = [np.exp(-cdist(x, y, "sqeuclidean") / 200).mean() for x, y in ((a, a), (b, b), (a, b))]
    assert scores["clip_mmd"] == pytest.approx(1000 * np.dot(means, [1, 1, -2]), rel=1e-3)


def test_training_takes_them_on_the_features_of_fd_dinov2(data, dinov2, tmp_path):
    own, run = shutil.copytree(data, tmp_path / "data"), tmp_path / "run"
    flags = ["--config", "smoke", "--evaluation.dinov2", dinov2, "--evaluation.recall_dinov2.neighbours", 8]
    flags += ["--evaluation.metrics", "[precision_dinov2,recall_dinov2,fd_dinov2]"]
    command("prepare", "--source", "scenes", "--out", own, *flags)
    command("train", "--run_dir", run, "--data.path", own, "--train.steps", 1, *flags)
    row = json.loads((run / "evaluations.jsonl").read_text())
    assert list(row["protocol"]["references"]) == ["dinov2"] and row["protocol"]["recall_dinov2"] == {"neighbours": 8}
    assert "recall_dinov2" in row["too_few_samples"] and "precision_dinov2" not in row["too_few_samples"]
    assert (row["precision_dinov2"] * 16).is_integer() and (row["recall_dinov2"] * 8).is_integer()
