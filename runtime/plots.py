"""Writes plots and images. A file's suffix decides its format. matplotlib is imported only to write a plot."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icfg.runtime.errors import require
from icfg.runtime.files import write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL import Image

# Without their dates, the same figure always gives the same bytes.
_VECTOR_METADATA: dict[str, dict[str, Any]] = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
_RASTER_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG"},
    ".jpg": {"format": "JPEG", "quality": 95, "subsampling": 0},
    ".jpeg": {"format": "JPEG", "quality": 95, "subsampling": 0},
}
SUFFIXES_IN_WORDS = ".png, .jpg, .pdf or .svg"


def require_plot_suffix(path: Path, flag: str) -> None:
    is_known = path.suffix.lower() in _RASTER_OPTIONS | _VECTOR_METADATA
    require(is_known, f"{flag} must name a file that ends in {SUFFIXES_IN_WORDS}, not {path}")


def require_new_figure(path: Path) -> None:
    """Refuse an --out of an unknown format, or one that would replace a figure or its file of numbers."""
    require_plot_suffix(path, "--out")
    for each in (path, path.with_suffix(".json")):
        require(not each.exists(), f"{each} exists; choose another --out")


def is_vector(suffix: str) -> bool:
    return suffix.lower() in _VECTOR_METADATA


def image_bytes(image: "Image.Image", suffix: str) -> bytes:
    """Return the image as the content of a PNG or JPEG file."""
    file = io.BytesIO()
    image.save(file, **_RASTER_OPTIONS[suffix.lower()])
    return file.getvalue()


def plot_bytes(figure: "Figure", suffix: str, dpi: float = 100) -> bytes:
    """Return the figure as the content of a file with this suffix. In PDF and SVG, text and lines are vectors."""
    import matplotlib as mpl
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from PIL import Image

    if not is_vector(suffix):
        figure.set_dpi(dpi)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
        return image_bytes(Image.frombytes("RGBA", size, pixels).convert("RGB"), suffix)
    file = io.BytesIO()
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default. Type 42 is TrueType.
    with mpl.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "icfg"}):
        figure.savefig(file, format=suffix[1:].lower(), dpi=dpi, metadata=_VECTOR_METADATA[suffix.lower()])
    return file.getvalue()


def write_plot(path: Path, figure: "Figure", dpi: int) -> None:
    write_bytes(path, plot_bytes(figure, path.suffix, dpi))
