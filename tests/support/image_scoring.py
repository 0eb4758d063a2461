"""Helpers for the tests of `evaluate --images`."""

import json

import numpy as np
from jobs import command
from PIL import Image


def make_images(count, size=(32, 32), seed=0):
    """Return smooth random RGB images, with shape (count, height, width, 3)."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(pixels).resize(size) for pixels in coarse])


def write_images(directory, names, images=None):
    """Write one image for each name, and return the directory."""
    for name, pixels in zip(names, make_images(len(names)) if images is None else images, strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name)
    return directory


def write_numbered_images(directory, images):
    return write_images(directory, [f"{index:06d}.png" for index in range(len(images))], images)


def score_images(path, *flags):
    output_path = path.with_name("scores.json")
    command("evaluate", "--images", path, "--json", output_path, *flags)
    return json.loads(output_path.read_text())
