"""Draws, captions and recognises the images of the toy data set. Each shows one coloured shape in one corner."""

import re
from dataclasses import dataclass

import numpy as np

COLOURS = {
    "red": (245, 10, 10),
    "green": (10, 245, 10),
    "blue": (10, 10, 245),
    "yellow": (245, 245, 10),
    "pink": (245, 10, 245),
    "white": (250, 250, 250),
}
SHAPES = {"circle": 0.11, "square": 0.155, "triangle": 0.085}  # Each shape covers about this share of the image.
PLACES = {
    "top left": (0.29, 0.29),
    "top right": (0.71, 0.29),
    "bottom left": (0.29, 0.71),
    "bottom right": (0.71, 0.71),
}
ATTRIBUTES = (tuple(COLOURS), tuple(SHAPES), tuple(PLACES))
# This is the probability that a random, well-drawn image matches a prompt that names all three attributes.
CHANCE = 1 / (len(COLOURS) * len(SHAPES) * len(PLACES))
# A blob counts as a shape only if its intersection over union with the ideal shape is at least this large.
MIN_OVERLAP = 0.8


@dataclass(frozen=True)
class Scene:
    """The attributes that an image shows or a caption names. None means that one is not named or not recognisable."""

    colour: str | None
    shape: str | None
    place: str | None

    @property
    def caption(self) -> str:
        """Describe the scene, as in "a red circle in the top left"."""
        words = ["a"]
        if self.colour:
            words.append(self.colour)
        words.append(self.shape or "shape")
        if self.place:
            words.append(f"in the {self.place}")
        return " ".join(words)

    @classmethod
    def parse(cls, caption: str) -> "Scene":
        """Find the first colour, shape and place that a caption names."""
        attributes = []
        for values in ATTRIBUTES:
            match = re.search(rf"\b({'|'.join(values)})\b", caption.lower())
            attributes.append(match[0] if match else None)
        return cls(*attributes)

    def embedding(self) -> np.ndarray:
        """Return a unit vector made of a constant and a one-hot code for each attribute.

        The cosine between scenes a and b is (1 + attributes shared) / √((1 + known in a)(1 + known in b)).
        """
        own_values = (self.colour, self.shape, self.place)
        indicators = [True]
        for values in ATTRIBUTES:
            indicators += [value in own_values for value in values]
        vector = np.array(indicators)
        return (vector / np.sqrt(vector.sum())).astype(np.float32)


def random_scene(rng: np.random.Generator) -> Scene:
    return Scene(*(values[rng.integers(len(values))] for values in ATTRIBUTES))


def careless_description(scene: Scene, rng: np.random.Generator) -> Scene:
    """Imitate a careless caption: omit each attribute with probability 0.25, and guess it with probability 0.1."""
    guesses = random_scene(rng)
    uniforms = rng.random(len(ATTRIBUTES))
    attributes: list[str | None] = []
    for truth, guess, uniform in zip(vars(scene).values(), vars(guesses).values(), uniforms, strict=True):
        if uniform < 0.25:
            attributes.append(None)
        elif uniform < 0.35:
            attributes.append(guess)
        else:
            attributes.append(truth)
    return Scene(*attributes)


def _coverage(shape: str | None, x: float, y: float, area: float, size: int) -> np.ndarray:
    """Return the fraction of each pixel that a shape covers. The centroid (x, y) and area are relative to the image."""
    axis = (np.arange(size) + 0.5) / size
    dx, dy = axis[None, :] - x, axis[:, None] - y
    if shape == "circle":
        signed_distance = np.sqrt(area / np.pi) - np.hypot(dx, dy)
    elif shape == "square":
        signed_distance = np.sqrt(area) / 2 - np.maximum(abs(dx), abs(dy))
    else:  # The triangle is equilateral and points up.
        signed_distance = np.sqrt(area / 27**0.5) - np.maximum(dy, 0.75**0.5 * abs(dx) - dy / 2)
    return np.clip(signed_distance * size + 0.5, 0, 1)


def draw(scene: Scene, rng: np.random.Generator, size: int) -> np.ndarray:
    """Draw the scene as a uint8 array (size, size, 3). The exact position, the area and the background are random."""
    x, y = np.add(PLACES[str(scene.place)], rng.uniform(-0.03, 0.03, 2))
    if scene.shape == "triangle":
        y += 0.04  # Otherwise its tip would leave the image.
    area = SHAPES[str(scene.shape)] * rng.uniform(0.9, 1.1)
    coverage = _coverage(scene.shape, x, y, area, size)[..., None]
    # The background is near middle grey, because at t = 1000 the schedule still shows the data's mean brightness.
    grey = rng.uniform(110, 130)
    return (coverage * COLOURS[str(scene.colour)] + (1 - coverage) * grey).round().astype(np.uint8)


def read(image: np.ndarray) -> Scene:
    """Recognise the scene in a square uint8 image.

    The attributes are None unless the image shows one shape of a plausible size on a plain background.
    """
    size = len(image)
    pixels = image.astype(np.float32)
    background = np.median(pixels, axis=(0, 1))
    contrast = np.linalg.norm(pixels - background, axis=-1)
    core = contrast >= np.quantile(contrast, 0.95)
    coverage = contrast / max(float(np.median(contrast[core])), 100)
    coverage = np.where(coverage > 0.2, coverage.clip(max=1), 0)
    area = float(coverage.mean())
    if not 0.05 < area < 0.25:
        return Scene(None, None, None)
    axis = (np.arange(size) + 0.5) / size
    x = float(coverage.mean(axis=0) @ axis) / size / area
    y = float(coverage.mean(axis=1) @ axis) / size / area
    core_colour = pixels[core].mean(axis=0)

    def colour_distance(colour: str) -> float:
        return float(np.linalg.norm(core_colour - COLOURS[colour]))

    def overlap(shape: str) -> float:
        ideal = _coverage(shape, x, y, area, size)
        return np.minimum(ideal, coverage).sum() / np.maximum(ideal, coverage).sum()

    def place_distance(place: str) -> float:
        place_x, place_y = PLACES[place]
        return np.hypot(place_x - x, place_y - y)

    shape = max(SHAPES, key=overlap)
    return Scene(
        colour=min(COLOURS, key=colour_distance),
        shape=shape if overlap(shape) >= MIN_OVERLAP else None,
        place=min(PLACES, key=place_distance),
    )
