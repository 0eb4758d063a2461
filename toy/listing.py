"""The toy data set as a source of captioned image files."""

import io
from functools import partial

import numpy as np
from PIL import Image

from icfg.datasets.sources import Item, Report, Source
from icfg.toy import scenes


def _png(scene: scenes.Scene, seed: int, resolution: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(scenes.draw(scene, np.random.default_rng(seed), resolution)).save(file, "PNG", compress_level=0)
    return file.getvalue()


def scene_source(count: int, resolution: int, limit: int | None = None) -> Source:
    """List the images. Each has its exact caption. A training image also has two careless ones, so that r varies."""

    def split(name: str, seed: int, size: int, careless: int) -> list[Item]:
        rng, items = np.random.default_rng(seed), []
        for index in range(min(size, limit or size)):
            scene = scenes.random_scene(rng)
            captions = (scene.caption, *(scenes.careless_description(scene, rng).caption for _ in range(careless)))
            items.append(
                Item(f"{name}/{index}", captions, 0, partial(_png, scene, int(rng.integers(2**62)), resolution))
            )
        return items

    splits = {"train": split("train", 0, count, careless=2), "val": split("val", 1, count // 8, careless=0)}
    return Source(splits, {}, Report("scenes drawn with separate seeds"), limit if limit and limit < count else None)
