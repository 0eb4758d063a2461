"""Decodes image files into square RGB images."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from icfg.runtime.errors import UserError, require

MAX_PIXELS = 80_000_000  # This is below the size at which Pillow warns of decompression bombs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
EXIF_TRANSPOSES = {  # The keys are EXIF orientations.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITE_MEAN, WHITE_FLOOR = 245, 180  # JPEG's ringing darkens a white border, but no more than this.

Image.init()  # This fills Image.OPEN before any thread reads it.
# Pillow refuses a PNG whose colour profile or text unpacks to over 1 MiB, as Photoshop's often do.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class ReducedImage(NamedTuple):
    """The result of `decode_reduced_image`."""

    image: Image.Image
    scale: float  # The length of a side at full scale, divided by its length in `image`.
    file_format: str | None
    exif_orientation: int  # It is already applied to `image`. 1 means no transposition.


def crop_image(
    data: bytes,
    resolution: int,
    original_size: tuple[int, int] | None = None,
    resample: Image.Resampling = Image.Resampling.LANCZOS,
) -> np.ndarray:
    """Decode an image, crop its centre square, and resize that. `remove_borders` takes `original_size`.

    The default `resample` filter is U-ViT's. The result is a uint8 array of shape (resolution, resolution, 3).
    """
    # Crop first, because resize(box=...) would blend in pixels from outside the box.
    square = crop_center_square(remove_borders(decode_image(data), original_size))
    return np.array(square.resize((resolution, resolution), resample))


def crop_center_square(image: Image.Image) -> Image.Image:
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side))


def decode_image(data: bytes) -> Image.Image:
    """Decode an image as a viewer shows it, in RGB."""
    with _open_checked(data) as image:
        image.load()
        return _to_rgb(_apply_exif_orientation(image))


def decode_reduced_image(data: bytes, min_side: int) -> ReducedImage:
    """Like `decode_image`, but decode a JPEG at as little as 1/8 scale, with sides of at least `min_side` pixels."""
    with _open_checked(data) as image:
        full_width = image.width
        draft = image.draft(None, (min_side, min_side))
        image.load()
        file_format, orientation = image.format, _read_exif_orientation(image)
        if draft:  # The decoder rounds the size up. `box` is the exact extent of the image.
            _, box = draft
            image = image.resize((round(box[2]), round(box[3])), Image.Resampling.BILINEAR, box)
        scale = full_width / image.width
        return ReducedImage(_to_rgb(_apply_exif_orientation(image)), scale, file_format, orientation)


def remove_borders(image: Image.Image, original_size: tuple[int, int] | None) -> Image.Image:
    """Undo img2dataset's padding of an image of `original_size` to a square. Borders that are not white stay."""
    if original_size is None or image.width != image.height:
        return image
    side = image.width
    width, height = (max(1, round(length * side / max(original_size))) for length in original_size)
    left, top = (side - width) // 2, (side - height) // 2
    is_border = np.ones((side, side), dtype=bool)
    is_border[top : top + height, left : left + width] = False
    border = np.asarray(image.convert("L"))[is_border]
    is_white = border.size and border.mean() >= WHITE_MEAN and (border < WHITE_FLOOR).mean() < 0.01
    return image.crop((left, top, left + width, top + height)) if is_white else image


@contextmanager
def _open_checked(data: bytes) -> Iterator[Image.Image]:
    """Yield the undecoded image if it has at most MAX_PIXELS. Convert the block's exceptions to UserError."""
    try:
        image = _open(data)
        require(
            image.width * image.height <= MAX_PIXELS,
            f"has {image.width:,} x {image.height:,} pixels; the limit is {MAX_PIXELS // 10**6} megapixels",
        )
        yield image
    except UserError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen unrelated exception types.
        raise UserError(f"cannot be decoded: {error}") from error


def _open(data: bytes) -> Image.Image:
    """Read the image's header.

    This avoids `Image.open`, which warns about large images. A warning cannot be silenced for only one thread.
    """
    for name in FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(data[:16]) is True:
            return factory(io.BytesIO(data), "")
    require(data[4:12] not in (b"ftypheic", b"ftypheix", b"ftypmif1"), "is a HEIC image; convert it to JPEG or PNG")
    raise UserError(f"is not an image in a supported format ({', '.join(FORMATS)})")


def _read_exif_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers ignore damaged EXIF data, but ImageOps.exif_transpose fails on it.
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in EXIF_TRANSPOSES:
            return int(orientation)
    return 1


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    transpose = EXIF_TRANSPOSES.get(_read_exif_orientation(image))
    return image if transpose is None else image.transpose(transpose)


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB. Transparent parts become white."""
    require(image.mode not in ("I", "F"), "has signed or 32-bit samples, which have no fixed range")
    if image.mode.startswith("I;16"):  # convert() would clip 16-bit values at 255.
        samples = np.asarray(image)
        gray = (samples >> 8).astype(np.uint8)
        if "transparency" in image.info:
            gray[samples == image.info["transparency"]] = 255
        image = Image.fromarray(gray)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
