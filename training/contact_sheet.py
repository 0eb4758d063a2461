"""Draws some crops of a prepared source with their captions, so that a wrong crop or pairing shows at a glance."""

from pathlib import Path

from PIL import Image

from icfg.datasets.images import crop_image
from icfg.datasets.preparation.overview import evenly_spaced
from icfg.datasets.sources import Item
from icfg.runtime import processes
from icfg.storage.grids import captioned_grid

FILENAME = "contact_sheet.png"
COLUMNS, ROWS = 6, 4  # The last row is for validation images.
MAX_SIDE = 256


def write_contact_sheet(train: list[Item], val: list[Item], resolution: int, out: Path) -> None:
    shown = evenly_spaced(train, COLUMNS * (ROWS - 1))
    held_out = evenly_spaced(val, COLUMNS if train else COLUMNS * ROWS)
    side = min(resolution, MAX_SIDE)
    images = [Image.fromarray(crop_image(item.read(), side, item.original_size)) for item in shown + held_out]
    captions = [item.captions[0] for item in shown] + [f"(val) {item.captions[0]}" for item in held_out]
    title = "Images as they are cropped, each with its first caption"
    captioned_grid(images, captions, COLUMNS, title).save(out / FILENAME)
    processes.say(f"check the crops and captions in {out / FILENAME}")
