import itertools

import numpy as np
import pytest

from icfg.datasets.manifest import Dataset
from icfg.toy import scenes
from icfg.toy.scenes import Scene

ALL = [Scene(*values) for values in itertools.product(*scenes.ATTRIBUTES)]


@pytest.mark.parametrize("size", [16, 24, 32, 64])
def test_every_scene_is_read_back_from_its_image_and_its_caption(size):
    rng = np.random.default_rng(size)
    for scene in ALL * 3:
        assert scenes.read(scenes.draw(scene, rng, size)) == scene == Scene.parse(scene.caption)
    assert len(ALL) == round(1 / scenes.CHANCE)


def test_noise_blanks_and_two_shapes_pass_for_no_scene():
    rng = np.random.default_rng(0)
    pair = [scenes.draw(Scene("red", "square", place), rng, 32) for place in ("top left", "bottom right")]
    for image in (rng.integers(256, size=(32, 32, 3)), np.zeros((32, 32, 3)), np.maximum(*pair)):
        assert scenes.read(image.astype(np.uint8)) not in ALL


def test_the_stored_similarity_is_the_closed_form(data):
    split, seen = Dataset(data).split("train"), set()
    for record in split:
        true = vars(Scene.parse(record.captions[0])).values()
        for caption, r in zip(record.captions, record.r, strict=True):
            said = [value for value in vars(Scene.parse(caption)).values() if value]
            assert r == pytest.approx((1 + len({*said} & {*true})) / (4 * (1 + len(said))) ** 0.5)
            seen.add(round(r, 3))
    assert len(seen) >= 5
