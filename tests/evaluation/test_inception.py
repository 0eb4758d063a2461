"""Our path against clean-fid's own on the same images, with weights made here in place of Inception's."""

import hashlib
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from cleanfid import fid as cleanfid
from cleanfid import inception_pytorch, inception_torchscript
from cleanfid.features import build_feature_extractor
from jobs import command, rows, smoke, steps
from PIL import Image

from icfg.datasets.images import crop_image
from icfg.datasets.loader import Examples
from icfg.datasets.manifest import Dataset
from icfg.evaluation import inception_weights
from icfg.evaluation.extractors import Inception
from icfg.pipeline import Pipeline
from icfg.runtime.errors import UserError

CPU = torch.device("cpu")


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 9, stride=9), torch.nn.AdaptiveMaxPool2d(32))

    def forward(self, x):
        return self.layers(x)


@pytest.fixture(scope="module")
def weights_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch") / "hub" / "checkpoints"
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception_pytorch, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        network = inception_pytorch.fid_inception_v3()
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    torch.save(network.state_dict(), folder / Path(inception_pytorch.FID_WEIGHTS_URL).name)
    torch.jit.script(Scripted()).save(str(folder / "inception-2015-12-05.pt"))
    return folder


@pytest.fixture
def local_weights(weights_folder, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(weights_folder.parent.parent))
    return weights_folder


def clean_fids_features(images, folder, model, mode):
    folder.mkdir()
    for number, image in enumerate(images):
        image.save(folder / f"{number:02d}.png")
    return cleanfid.get_folder_features(str(folder), model, 0, device=CPU, mode=mode, verbose=False).astype(np.float64)


@pytest.mark.parametrize("mode", ["legacy_pytorch", "clean"])
@pytest.mark.parametrize("size", [256, 400])
def test_features_equal_clean_fids_from_png_files(local_weights, tmp_path, mode, size):
    images = np.random.default_rng(0).integers(256, size=(2, size, size, 3), dtype=np.uint8)
    if mode == "clean":
        model = inception_torchscript.InceptionV3W(str(local_weights), download=False)
    else:
        model = build_feature_extractor(mode, CPU, use_dataparallel=False)
    theirs = clean_fids_features(map(Image.fromarray, images), tmp_path / "png", model, mode)
    with torch.no_grad():
        ours = Inception(mode).eval()(torch.tensor(images).permute(0, 3, 1, 2))
    assert ours.shape == (2, 2048) and np.abs(theirs[0] - theirs[1]).max() > 1e-2
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=2e-4)


def test_logged_fid_and_kid_equal_those_of_clean_fids_features_of_files(local_weights, photos, tmp_path):
    flags = ["--evaluation.metrics", "[fid,kid]", "--evaluation.samples", 6]
    command("prepare", "--config", "smoke", "--source", photos, "--out", tmp_path / "data", *flags)
    command(*smoke(tmp_path / "run", tmp_path / "data", "--train.steps", 2, *flags))
    (row,) = rows(tmp_path / "run" / "evaluations.jsonl")

    prompts = [Examples(Dataset(tmp_path / "data").split("val"), 0).caption(n) for n in range(6)]
    model = build_feature_extractor("legacy_pytorch", CPU, use_dataparallel=False)
    real = [Image.fromarray(crop_image(path.read_bytes(), 16)) for path in sorted(photos.glob("val/*.jpg"))]
    a = clean_fids_features(real, tmp_path / "real", model, "legacy_pytorch")
    b = clean_fids_features(
        Pipeline.from_pretrained(tmp_path / "run")(prompts), tmp_path / "fake", model, "legacy_pytorch"
    )
    x, y = ((side - side.mean(axis=0)) / 5**0.5 for side in (a, b))
    exact = ((a.mean(0) - b.mean(0)) ** 2).sum() + (x**2).sum() + (y**2).sum() - 2 * np.linalg.norm(x @ y.T, "nuc")
    assert row["fid"] == pytest.approx(exact, rel=1e-3)
    assert row["kid"] == pytest.approx(cleanfid.kernel_distance(a, b, 1), rel=1e-3)
    assert row["too_few_samples"] == ["fid"]


def test_pytorch_fid_statistics_serve_and_are_refused_where_they_do_not_fit(local_weights, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "step-000000010")
    np.savez(tmp_path / "fid.npz", mu=np.full(2048, 1000.0), sigma=np.zeros((2048, 2048)))
    for resolution in (16, 256):
        out = tmp_path / f"{resolution}.safetensors"
        command("convert", "statistics", tmp_path / "fid.npz", "--out", out, "--resolution", resolution)
    flags = ["evaluate", run, "--evaluation.metrics", "[fid]", "--evaluation.samples", 2, "--evaluation.reference"]
    with pytest.raises(UserError, match="resolution: 256 → 16"):
        command(*flags, tmp_path / "256.safetensors")
    with pytest.raises(UserError, match="inception-legacy_pytorch → inception-clean"):
        command(*flags, tmp_path / "16.safetensors", "--evaluation.fid_mode", "clean")
    command(*flags, tmp_path / "16.safetensors")
    assert rows(run / "evaluations.jsonl")[-1]["fid"] == pytest.approx(2048 * 1000**2, rel=0.05)


@pytest.fixture
def download(server, tmp_path, monkeypatch):
    """Inception's address points at a local server, the cache is empty, and the published file is b"weights"."""
    name = Path(inception_pytorch.FID_WEIGHTS_URL).name
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr(inception_pytorch, "FID_WEIGHTS_URL", f"{server.url}/{name}")
    monkeypatch.setitem(inception_weights.SHA256, name, hashlib.sha256(b"weights").hexdigest())
    monkeypatch.setattr(inception_weights, "TIMEOUT_SECONDS", 0.2)
    return lambda: inception_weights.inception_weights(inception_pytorch.FID_WEIGHTS_URL)


def test_the_published_file_is_downloaded_once(download, server, capsys):
    server.answer = lambda path: (200, {}, b"weights")
    assert download() == download() and download()[0].read_bytes() == b"weights"
    assert len(server.requests) == 1 and not capsys.readouterr().err
    download()[0].write_bytes(b"another network")
    download()
    assert "its scores are not FID" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda path: (200, {}, b"<html>Sign in to the network</html>"), "checksum"),
        (lambda path: (200, {"Content-Length": "7"}, b"wei"), "checksum"),
        (lambda path: time.sleep(1) or (200, {}, b"weights"), "timed out"),
    ],
    ids=["another file", "cut short", "silence"],
)
def test_a_bad_download_leaves_no_file(download, server, tmp_path, answer, cause):
    server.answer = answer
    with pytest.raises(UserError, match=cause):
        download()
    assert not [path for path in (tmp_path / "empty").rglob("*") if path.is_file() and path.stat().st_size]


def test_missing_weights_stop_a_run_before_its_first_step(download, data, tmp_path):
    with pytest.raises(UserError, match=r"save http://.*\.pth as .*empty/hub/checkpoints"):
        command(*smoke(tmp_path / "run", data, "--evaluation.metrics", "[fid]"))
    assert not steps(tmp_path / "run")


def test_missing_statistics_stop_a_run_before_its_first_step(local_weights, data, tmp_path):
    with pytest.raises(UserError, match=r"inception-clean.safetensors are missing; .* rerun tools/prepare.py"):
        command(*smoke(tmp_path / "run", data, "--evaluation.metrics", "[fid]", "--evaluation.fid_mode", "clean"))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
