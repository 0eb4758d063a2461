"""The whole chain learns: after training on the toy data set, the images follow their prompts."""

import numpy as np
from jobs import command

from icfg.pipeline import Pipeline

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
CORNERS = {"top left": (0, 0), "top right": (0, 1), "bottom left": (1, 0), "bottom right": (1, 1)}


def test_a_trained_model_puts_the_prompts_colour_in_the_prompts_corner(tmp_path):
    small = ["--data.resolution", 12, "--data.scenes", 1024, "--model.width", 64, "--model.depth", 2]
    small += ["--model.patch_size", 3, "--optimizer.lr", 0.01]
    quiet = [f"--{name}_every=0" for name in ("train.validate", "train.preview", "train.save")]
    flags = [*small, *quiet, "--evaluation.metrics=[]", "--train.trackers=[]", "--train.steps", 800]
    command("train", "--config", "demo", "--run_dir", tmp_path, *flags)

    cases = [(colour, corner) for colour in COLOURS for corner in CORNERS] * 2
    images = Pipeline.from_pretrained(tmp_path)([f"a {colour} square in the {corner}" for colour, corner in cases])
    right = 0
    for (colour, corner), image in zip(cases, images, strict=True):
        quarters = np.asarray(image, float).reshape(2, 6, 2, 6, 3).mean(axis=(1, 3))
        place = np.unravel_index(np.ptp(quarters, axis=-1).argmax(), (2, 2))  # The background is grey.
        right += place == CORNERS[corner] and tuple(quarters[place] > quarters[place].mean()) == COLOURS[colour]
    assert right >= 0.8 * len(cases)  # Chance is one in 24.
