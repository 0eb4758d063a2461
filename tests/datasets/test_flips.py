import shutil

import numpy as np
import pytest
import torch
from jobs import checkpoint, command, plugins, smoke, tensor_bytes
from PIL import Image, ImageOps

from icfg.datasets.loader import Examples
from icfg.datasets.mirroring import survives_mirroring
from icfg.runtime.errors import UserError
from icfg.storage.run import Run
from icfg.training.config_files import load_config
from icfg.training.preparation import open_data

EDGES = (*plugins("edge_alignment"), "--data.features", "[edges]")


@pytest.mark.parametrize(
    "caption", ["a dog on the left", "Right-hand lane", "the upper-left corner", "the leftmost cup", "anticlockwise"]
)
def test_a_caption_that_names_a_side_is_not_mirrored(caption):
    assert not survives_mirroring(caption) and survives_mirroring("a bright red bus")


def test_a_flip_gives_the_latent_and_the_features_of_the_mirrored_photo(encoder_flags, tiny_encoders, tmp_path):
    """The mirrored photos are also prepared as a data set of their own, which is the reference."""
    random = np.random.default_rng(0)
    for split, count in (("train", 10), ("val", 2)):
        for number in range(count):
            photo = Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8))
            for name, image in (("photos", photo), ("mirrored", ImageOps.mirror(photo))):
                (tmp_path / name / split).mkdir(parents=True, exist_ok=True)
                image.save(tmp_path / name / split / f"{number}.png")
                (tmp_path / name / split / f"{number}.txt").write_text("a cat\na cat on the left\n")

    def examples(name, flip):
        out = tmp_path / f"{name}-data"
        flags = ["--source", tmp_path / name, "--out", out, "--data.flip", flip, *EDGES, *encoder_flags]
        command("prepare", "--config", "smoke", *flags)
        settings = {"data": {"path": str(out), "flip": flip, "features": ["edges"]}, "encoders": tiny_encoders}
        data = open_data(load_config("smoke", settings), Run(tmp_path))
        return Examples(data.dataset.split("train"), 0, features=data.features, mirrored=data.mirrored)

    plain, mirrored, flipping = examples("photos", False), examples("mirrored", False), examples("photos", True)
    a, b, ours = (each.batch(range(400), 16) for each in (plain, mirrored, flipping))
    flipped = (ours.moments != a.moments).flatten(1).any(dim=1)
    names_a_side = torch.tensor(["left" in plain.caption(number) for number in range(400)])
    assert not flipped[names_a_side].any() and 0.4 < flipped[~names_a_side].float().mean() < 0.6
    torch.testing.assert_close(ours.moments[flipped], b.moments[flipped])
    assert not torch.allclose(b.moments, a.moments.flip(-1), atol=0.01)  # Mirroring the latent would not have done.
    expected = torch.where(flipped[:, None, None], b.features["edges"], a.features["edges"])
    torch.testing.assert_close(ours.features["edges"], expected)
    assert ours.noise.equal(a.noise) and ours.time.equal(a.time) and ours.text.equal(a.text)


def test_flips_need_their_preparation_and_resume_exactly(data, trained, tmp_path):
    data, run = shutil.copytree(data, tmp_path / "data"), tmp_path / "run"
    with pytest.raises(UserError, match=r"rerun tools/prepare\.py with --data\.flip true"):
        command(*smoke(run, data, "--data.flip", True))
    command("prepare", "--config", "smoke", "--source", "scenes", "--out", data, "--data.flip", True)
    command(*smoke(run, data, "--data.flip", True))
    unbroken = tensor_bytes(run, 20)
    shutil.rmtree(checkpoint(run, 20))
    command("train", "--resume", run)
    assert tensor_bytes(run, 20) == unbroken != tensor_bytes(trained, 20)
