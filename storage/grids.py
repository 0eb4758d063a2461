"""Lays out grids of square images: with a caption below each image, or with labels along the rows and columns."""

import math
from collections.abc import Sequence

from PIL import Image

from icfg.storage.sheets import Sheet, line_height, wrap

COLUMNS = 4
MAX_LINES = 3  # A longer caption, title or column label is shortened.
# These sizes are in pixels.
GAP = 8
CAPTION_FONT_SIZE = 11
MIN_SIDE = 160


def captioned_grid(
    images: Sequence[Image.Image], captions: Sequence[str], columns: int = COLUMNS, title: str = ""
) -> Sheet:
    """Lay the images out in rows, with the title at the top and each caption below its image."""
    side, text_height = _shown_side(images), line_height(CAPTION_FONT_SIZE)
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    cell_width, cell_height = side + GAP, side + MAX_LINES * text_height + GAP
    title_lines = wrap(title, columns * side, CAPTION_FONT_SIZE, MAX_LINES)
    top = GAP + (len(title_lines) * text_height + GAP if title_lines else 0)

    sheet = Sheet(GAP + columns * cell_width, top + rows * cell_height, CAPTION_FONT_SIZE)
    sheet.write(title_lines, GAP, GAP)
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        row, column = divmod(index, columns)
        x, y = GAP + column * cell_width, top + row * cell_height
        sheet.paste(image, x, y, side)
        sheet.write(wrap(caption, side, CAPTION_FONT_SIZE, MAX_LINES), x, y + side + 1)
    return sheet


def labelled_grid(
    rows: Sequence[Sequence[Image.Image]], row_labels: Sequence[str] = (), column_labels: Sequence[str] = ()
) -> Sheet:
    """Lay out a table of images, with labels at the left and at the top. Without labels, there is no margin."""
    side = _shown_side([image for row in rows for image in row])
    font_size, gap = side // 11, side // 40
    text_height, label_width = line_height(font_size), side * 5 // 4
    headers = [wrap(label, side, font_size, MAX_LINES) for label in column_labels]
    left = label_width + 3 * gap if row_labels else 0
    top = max(map(len, headers)) * text_height + 2 * gap if headers else 0

    step = side + gap
    sheet = Sheet(left + len(rows[0]) * step - gap, top + len(rows) * step - gap, font_size)
    for column, lines in enumerate(headers):
        sheet.write(lines, left + column * step + side / 2, top - gap - len(lines) * text_height, centred=True)
    for row, label in enumerate(row_labels):
        lines = wrap(label, label_width, font_size, side // text_height)
        sheet.write(lines, gap, top + row * step + (side - len(lines) * text_height) // 2)
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            sheet.paste(image, left + column * step, top + row * step, side)
    return sheet


def _shown_side(images: Sequence[Image.Image]) -> int:
    """Return the side at which all the images are shown. Small ones grow by a whole factor, so that the text fits."""
    largest = max(image.width for image in images)
    return largest * math.ceil(MIN_SIDE / largest)
