"""A white sheet with images and lines of text on it. It can be saved as pixels, or with its text as vectors."""

import textwrap
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from icfg.runtime.errors import require
from icfg.runtime.files import write_bytes
from icfg.runtime.plots import image_bytes, is_vector, plot_bytes

MAX_SIDE = 65_000  # JPEG ends a little above this many pixels.
POINTS_AN_INCH = 72  # In a vector file, each pixel of the sheet is one point.


class Line(NamedTuple):
    """One line of text, which starts at `x` and stands on the baseline `y`."""

    text: str
    x: float
    y: float


class Sheet:
    """All positions and sizes are in pixels, from the top left."""

    def __init__(self, width: int, height: int, font_size: int) -> None:
        require(max(width, height) <= MAX_SIDE, f"a grid may be {MAX_SIDE:,} pixels long at most; draw fewer images")
        self._size, self._font_size = (width, height), font_size
        self._images: list[tuple[Image.Image, int, int, int]] = []
        self._lines: list[Line] = []

    def paste(self, image: Image.Image, x: int, y: int, side: int) -> None:
        """Show a square image at this size. Its pixels are repeated, and never smoothed."""
        self._images.append((image, x, y, side))

    def write(self, lines: list[str], x: float, y: float, centred: bool = False) -> None:
        """Write lines downwards from `y`. They start at `x`, or are centred on it."""
        for number, text in enumerate(lines):
            left = x - _font(self._font_size).getlength(text) / 2 if centred else x
            self._lines.append(Line(text, round(left), y + number * line_height(self._font_size) + self._font_size))

    def to_bytes(self, suffix: str) -> bytes:
        """Return the content of a file with this suffix."""
        return self._as_vectors(suffix) if is_vector(suffix) else image_bytes(self._as_pixels(), suffix)

    def save(self, path: Path) -> None:
        write_bytes(path, self.to_bytes(path.suffix))

    def _as_pixels(self) -> Image.Image:
        sheet = Image.new("RGB", self._size, "white")
        for image, x, y, side in self._images:
            sheet.paste(image.resize((side, side), Image.Resampling.NEAREST), (x, y))
        draw = ImageDraw.Draw(sheet)
        for line in self._lines:
            draw.text((line.x, line.y), line.text, "black", _font(self._font_size), anchor="ls")
        return sheet

    def _as_vectors(self, suffix: str) -> bytes:
        """Each image is embedded without loss, at its own resolution."""
        import matplotlib.style
        from matplotlib.figure import Figure

        width, height = self._size
        with matplotlib.style.context(["default", {"image.composite_image": False}]):  # Not the user's own style.
            figure = Figure(figsize=(width / POINTS_AN_INCH, height / POINTS_AN_INCH))
            axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
            axes.set_axis_off()
            for image, x, y, side in self._images:
                axes.imshow(np.asarray(image), extent=(x, x + side, y + side, y), interpolation="none", aspect="auto")
            for line in self._lines:
                axes.text(line.x, line.y, line.text, size=self._font_size, parse_math=False)
            return plot_bytes(figure, suffix)


def line_height(font_size: int) -> int:
    return round(1.25 * font_size)


def wrap(text: str, width: int, font_size: int, max_lines: int) -> list[str]:
    """Break a text into lines that fit `width`. What needs more than `max_lines` is cut off with an ellipsis."""
    if "\n" in text:
        return [line for part in text.split("\n") for line in wrap(part, width, font_size, max_lines)][:max_lines]
    text = "".join(character if character.isprintable() else " " for character in text)
    font, characters = _font(font_size), 2 * width // font_size  # An average letter is half as wide as it is high.
    while True:
        lines = textwrap.wrap(text, characters, max_lines=max_lines, placeholder=" …")
        if characters <= 4 or all(font.getlength(line) <= width for line in lines):
            return lines
        characters -= 1


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Return matplotlib's default font, so that text is as wide in pixels as in vectors. Pillow's has no accents."""
    import matplotlib as mpl

    return ImageFont.truetype(Path(mpl.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
