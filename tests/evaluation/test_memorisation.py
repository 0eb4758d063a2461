import json

import numpy as np
import pytest
import torch
from jobs import command
from PIL import Image, ImageOps
from scipy.spatial.distance import cdist

from icfg.datasets.images import crop_image
from icfg.datasets.manifest import Dataset
from icfg.evaluation import memorisation
from icfg.runtime.errors import UserError


def check(out, *flags):
    command("memorisation", "--out", out, *flags)
    return json.loads(out.with_suffix(".json").read_text())


@pytest.mark.parametrize("block", [1, 7, 4096])
def test_the_search_in_blocks_finds_what_comparing_all_pairs_finds(data, monkeypatch, block):
    monkeypatch.setattr(memorisation, "MAX_BLOCK_IMAGES", block)
    train = Dataset(data).split("train")
    stored = np.stack([train[position].moments[:3].ravel() for position in range(64)])
    views = torch.randn(2, 9, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    both = np.stack([cdist(view.flatten(1), stored) for view in views]) / 768**0.5
    for number, match in enumerate(memorisation.nearest_training_images(views, train)):
        ordered = np.sort(both[:, number].min(axis=0))
        assert both[int(match.mirrored), number, match.position] == ordered[0]
        assert (match.distance, match.ratio) == pytest.approx((ordered[0], ordered[0] / ordered[1:11].mean()), 1e-4)


@pytest.mark.parametrize("autoencoder", ["pixels", "vae"])
def test_copies_are_found_even_if_mirrored_and_new_images_are_not(photos, tiny_encoders, tmp_path, autoencoder):
    data, folder = tmp_path / "data", tmp_path / "samples"
    flags = ["--encoders.autoencoder", tiny_encoders["autoencoder"]] if autoencoder == "vae" else []
    command("prepare", "--config", "smoke", "--source", photos, "--out", data, *flags)
    folder.mkdir()

    def shown(name):
        return Image.fromarray(crop_image((photos / name).read_bytes(), 16))

    shown("val/01.jpg").save(folder / "a-new.png")
    Image.new("RGB", (16, 16), "grey").save(folder / "b-dull.png")
    shown("train/05.jpg").point(lambda value: value + 1).save(folder / "c-copy.png")
    ImageOps.mirror(shown("train/41.jpg")).save(folder / "d-mirrored.png")
    found = check(tmp_path / "pairs.png", "--images", folder, "--data.path", data)
    assert [(pair["sample"], pair["nearest"], pair["mirrored"]) for pair in found["pairs"][:2]] == [
        ("d-mirrored.png", "train/41.jpg", True),
        ("c-copy.png", "train/05.jpg", False),
    ]
    counts = [(found[name]["near_copies"], found[name]["count"]) for name in ("samples", "held_out")]
    assert counts == [(2, 4), (0, 6)]
    if autoencoder == "pixels":
        sheet, mirrored = np.asarray(Image.open(tmp_path / "pairs.png")), Image.open(folder / "d-mirrored.png")
        assert np.array_equal(sheet[30:190:10, 8:168:10], mirrored)
        assert np.array_equal(sheet[30:190:10, 176:336:10], mirrored)


def test_a_run_is_sampled_for_its_own_training_captions(trained, data, tmp_path):
    found = check(tmp_path / "pairs.pdf", "--checkpoint", trained, "--step", 10, "--samples", 5, "--guidance.w", 3)
    assert (found["guidance"]["w"], found["seed"], found["data"]) == (3, 0, str(data)) and found["sampler"]["steps"]
    train = Dataset(data).split("train")
    captions = {caption for position in range(64) for caption in train[position].captions}
    assert found["step"] == 10 and len(found["pairs"]) == 5 and {pair["prompt"] for pair in found["pairs"]} <= captions
    assert (tmp_path / "pairs.pdf").read_bytes().startswith(b"%PDF")


def test_other_data_than_the_runs_own_is_refused(trained, photos, tmp_path):
    command("prepare", "--config", "smoke", "--source", photos, "--out", tmp_path / "data")
    with pytest.raises(UserError, match="trained on other data"):
        check(tmp_path / "pairs.png", "--checkpoint", trained, "--data.path", tmp_path / "data")
