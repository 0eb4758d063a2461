"""Show a few of each run's preview images in the report, within a fixed number of bytes."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from icfg.experiments.report.blocks import Block, EmbeddedImage, Gallery, Heading
from icfg.experiments.report.runs import Entry
from icfg.runtime.errors import describe, warn

MAX_IMAGES_PER_RUN = 6
# All runs share these two budgets equally, but each run shows at least one image.
MAX_IMAGES = 48
MAX_BYTES = 6_000_000
OPENING_SHARE = 0.25  # The samples at the top of the page get this share of the bytes.


def preview_section(entries: Sequence[Entry]) -> Iterator[Block]:
    """Yield a gallery for each run that has previews."""
    previews_by_run = {entry: find(entry) for entry in entries}
    with_previews = [entry for entry in entries if previews_by_run[entry]]
    if not with_previews:
        return
    images_per_run = min(MAX_IMAGES_PER_RUN, max(1, MAX_IMAGES // len(with_previews)))
    bytes_per_image = int(MAX_BYTES * (1 - OPENING_SHARE)) // (images_per_run * len(with_previews))

    yield Heading("Samples during training", html_only=True)
    for entry in with_previews:
        previews = previews_by_run[entry]
        steps = _choose_steps(entry, set(previews), images_per_run)
        images = [image for step in steps if (image := embedded(previews[step], f"step {step:,}", bytes_per_image))]
        yield Gallery(f"Samples of {entry.name}: {len(images)} of {len(previews)} previews", images, folded=True)


def embedded(path: Path, caption: str, max_bytes: int) -> EmbeddedImage | None:
    """Return a preview as an image for the page, or None with a warning if its file is broken."""
    try:
        return EmbeddedImage(caption, "image/jpeg", _to_jpeg(path, max_bytes))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        # Pillow can raise any of these errors for a broken PNG file.
        warn(f"{path} is left out: {describe(error)}")
        return None


def find(entry: Entry) -> dict[int, Path]:
    """Return the run's preview files by step."""
    previews = {}
    for path in (entry.run.folder / "previews").glob("step-*.png"):
        match = re.fullmatch(r"step-(?P<step>[0-9]{9})", path.stem)
        if match:
            previews[int(match["step"])] = path
    return previews


def _choose_steps(entry: Entry, available: set[int], count: int) -> list[int]:
    """Choose up to `count` evenly spaced steps, which always include the last one.

    Steps that have a checkpoint or a score are preferred, if there are enough of them.
    """
    scored = [row["step"] for row in entry.scores]
    preferred = available & {*entry.run.steps(), *scored, max(available)}
    candidates = sorted(preferred if len(preferred) >= count else available)
    # The positions count down from the end, so that a count of one gives the last step.
    positions = np.linspace(len(candidates) - 1, 0, count).round().astype(int)
    return [candidates[position] for position in np.unique(positions)]


def _to_jpeg(path: Path, max_bytes: int) -> bytes:
    """Encode an image as JPEG. The image is made smaller until it fits in `max_bytes`, or until it is tiny."""
    with Image.open(path) as opened:
        image = opened.convert("RGB")
    while True:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=88, subsampling=0)
        if file.tell() <= max_bytes or min(image.size) < 8:
            return file.getvalue()
        image = image.resize((image.width * 3 // 4, image.height * 3 // 4), Image.Resampling.LANCZOS)
