"""The preprocessing of REPA's teacher, and runs that were trained before it matched the published code."""

import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
import yaml
from jobs import checkpoint, command, smoke, tensor_bytes
from torchvision.transforms.functional import normalize

from icfg.datasets.arrays import ArrayFolder
from icfg.experiments.study_plan import load_study
from icfg.runtime.errors import UserError
from icfg.training.repa_config import Dinov2Feature

LEGACY_FLAGS = ("--data.dinov2.preprocessing", "dgm_eval")
TRAINING_FLAGS = ("--loss.terms", "[denoising,repa]", "--loss.repa.projector_width", 16, "--evaluation.every", 0)


@pytest.fixture(scope="module")
def feature_flags(dinov2):
    return ["--data.features", "[dinov2]", "--data.dinov2.model", dinov2, "--data.dinov2.grid", 4]


@pytest.fixture(scope="module")
def legacy_run(data, feature_flags, tmp_path_factory):
    """A run of 20 steps whose files lack `preprocessing`, as in version 0.7.0. Its data has both teachers' features."""
    root = tmp_path_factory.mktemp("legacy")
    run, data = root / "run", shutil.copytree(data, root / "data")
    for flags in (LEGACY_FLAGS, ()):
        command("prepare", "--config", "smoke", "--source", "scenes", "--out", data, *feature_flags, *flags)
    command(*smoke(run, data, *feature_flags, *TRAINING_FLAGS, *LEGACY_FLAGS))
    settings = yaml.safe_load((run / "config.yaml").read_text())
    del settings["data"]["dinov2"]["preprocessing"]
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    (run / "history.json").unlink()  # It also records the setting.
    return run


@pytest.fixture
def interrupted_run(legacy_run, tmp_path):
    run = shutil.copytree(legacy_run, tmp_path / "run")
    shutil.rmtree(checkpoint(run, 20))
    return run


@torch.no_grad()
def test_teacher_uses_timm_positions_without_antialiasing(dinov2):
    """The resize is Keys' cubic kernel with a = -0.75, which is not widened for downsampling."""
    images = torch.randint(256, (2, 3, 64, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    source_indices = torch.arange(-2, 66)
    distance = (((torch.arange(56) + 0.5) * 64 / 56 - 0.5)[:, None] - source_indices).abs()
    inner = 1.25 * distance**3 - 2.25 * distance**2 + 1
    outer = -0.75 * (distance**3 - 5 * distance**2 + 8 * distance - 4) * (distance < 2)
    weights = torch.where(distance < 1, inner, outer) @ torch.eye(64)[source_indices.clamp(0, 63)]
    pixels = (
        weights @ normalize(images / 255, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD) @ weights.T
    )
    network = timm.create_model(f"local-dir:{dinov2}", pretrained=True, img_size=56).eval()
    expected = F.normalize(network.forward_features(pixels)[:, 1:], dim=-1)
    torch.testing.assert_close(Dinov2Feature(dinov2, grid=4).load().eval()(images), expected, atol=1e-4, rtol=0)


def test_legacy_features_keep_directory_name():
    legacy_name, current_name = (
        ArrayFolder.of_feature(None, "dinov2", feature).name
        for feature in (Dinov2Feature(preprocessing="dgm_eval"), Dinov2Feature())
    )
    assert legacy_name == "features-dinov2-0dcd5a6c" != current_name  # The name in version 0.7.0.


@pytest.mark.parametrize("method", ["resume", "rerun", "branch"])
def test_legacy_run_keeps_its_features(legacy_run, interrupted_run, feature_flags, tmp_path, method):
    run = tmp_path / "branch" if method == "branch" else interrupted_run
    arguments = {
        "resume": ("train", "--resume", run),
        "rerun": smoke(run, legacy_run.parent / "data", *feature_flags, *TRAINING_FLAGS),
        "branch": ("train", "--branch_from", interrupted_run, "--run_dir", run),
    }
    command(*arguments[method])
    assert tensor_bytes(run, 20) == tensor_bytes(legacy_run, 20)
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["dinov2"]["preprocessing"] == "dgm_eval"


def test_only_new_runs_use_published_teacher(legacy_run, interrupted_run, feature_flags, tmp_path):
    with pytest.raises(UserError, match=r"features\.dinov2"):
        command("train", "--resume", interrupted_run, "--data.dinov2.preprocessing", "repa")
    command(*smoke(tmp_path / "new", legacy_run.parent / "data", *feature_flags, *TRAINING_FLAGS))
    assert tensor_bytes(tmp_path / "new", 20) != tensor_bytes(legacy_run, 20)


def test_run_config_prepares_legacy_features(legacy_run, interrupted_run, data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    with pytest.raises(UserError, match=r"lacks the feature dinov2.*dgm_eval"):
        command("train", "--resume", interrupted_run, "--data.path", data)
    command("prepare", "--config", interrupted_run / "config.yaml", "--source", "scenes", "--out", data)
    command("train", "--resume", interrupted_run, "--data.path", data)
    assert tensor_bytes(interrupted_run, 20) == tensor_bytes(legacy_run, 20)


def test_added_study_seed_keeps_teacher(legacy_run, dinov2, tmp_path, capsys):
    shutil.copytree(legacy_run, tmp_path / "repa/seed0")
    variant = {"data": {"features": ["dinov2"], "dinov2": {"model": str(dinov2), "grid": 4}}}
    (tmp_path / "plan.yaml").write_text(
        yaml.safe_dump({"config": "smoke", "seeds": [1, 0], "variants": {"repa": variant}})
    )
    runs = load_study(str(tmp_path / "plan.yaml"), tmp_path, {}).runs
    assert [config.data.entries("features")["dinov2"].preprocessing for _, config in runs] == ["dgm_eval"] * 2
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(("stated", "expected"), [({}, "dgm_eval"), ({"preprocessing": "dgm_eval"}, "repa")])
def test_added_study_variant_inherits_unstated_teacher(legacy_run, dinov2, tmp_path, capsys, stated, expected):
    def make_variant(**teacher):
        return {"data": {"features": ["dinov2"], "dinov2": {"model": str(dinov2), "grid": 4, **teacher}}}

    shutil.copytree(legacy_run, tmp_path / "old/seed0")
    variants = {"plain": {}, "new": make_variant(), "old": make_variant(**stated)}
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump({"config": "smoke", "seeds": [0], "variants": variants}))
    configs = dict(load_study(str(tmp_path / "plan.yaml"), tmp_path, {}).runs)
    assert configs["new"].data.entries("features")["dinov2"].preprocessing == expected
    assert "no effect" not in capsys.readouterr().err
